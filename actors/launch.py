"""Places the actors and waits for the workers to load."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmstate.actors.cluster import Cluster
from warmstate.actors.rank import RankActor
from warmstate.actors.router import RouterActor
from warmstate.actors.worker import WorkerActor
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.scheduling.router import Routing
from warmstate.runtime.spec import ModelSpec

PLACEMENT_SECONDS = 120


def launch(
    spec: ModelSpec,
    config: EngineConfig,
    num_ranks: int,
    routing: Routing,
    cpus_per_rank: float,
    progress: Callable[[float], None] = lambda share: None,
    worker_class: type[WorkerActor] = WorkerActor,
) -> Cluster:
    """Needs a Ray session. A rank and its worker share one bundle, and so one host."""
    if config.device == "auto":
        config = replace(config, device="cuda" if ray.cluster_resources().get("GPU") else "cpu")
    gpus = int(config.device == "cuda")
    groups = [placement_group([{"CPU": cpus_per_rank, "GPU": gpus}], "STRICT_PACK") for _ in range(num_ranks)]
    if unplaced := ray.wait([group.ready() for group in groups], num_returns=num_ranks, timeout=PLACEMENT_SECONDS)[1]:
        needs = f"{cpus_per_rank:g} CPUs and {gpus} GPUs each"
        raise StartupError(f"Ray has no room for {len(unplaced)} of {num_ranks} ranks, which need {needs}")
    hosts = [placement_group_table(group)["bundles_to_node_id"][0] for group in groups]
    ranks = [
        _actor(RankActor, PlacementGroupSchedulingStrategy(group)).remote(i, gpus, worker_class)
        for i, group in enumerate(groups)
    ]
    router = _actor(RouterActor, "DEFAULT").remote(ranks, config.block_size, routing)
    try:
        workers = ray.get([rank.worker.remote() for rank in ranks])
        # All ranks look at the free memory before any of them starts to fill it.
        sharing = Counter(hosts)
        configs = ray.get([w.settle.remote(spec, config, sharing[h]) for w, h in zip(workers, hosts, strict=True)])
        pending = starts = [rank.start.remote(spec, c, router) for rank, c in zip(ranks, configs, strict=True)]
        while pending:
            done, pending = ray.wait(pending, timeout=0.2)
            ray.get(done)
            progress(sum(ray.get([worker.progress.remote() for worker in workers])) / num_ranks)
        return Cluster(router, ranks, ray.get(starts))
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, RayError):
            raise StartupError("a worker died while starting; the usual cause is too little memory") from error
        raise StartupError(first_line(cause)) from error


def _actor(cls: type, placement: object) -> Any:
    remote: Any = ray.remote(cls)
    return remote.options(num_cpus=0, scheduling_strategy=placement)
