"""The main process: starts a server in the order that finds mistakes soonest, and runs it until told to stop."""

import asyncio
import contextlib
import gc
import ipaddress
import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import uvloop
from rich.console import Console
from rich.progress import Progress

from warmstate.actors.plan import Plan
from warmstate.actors.private_ray import ray_session
from warmstate.actors.ray_watchdog import RayWatchdog
from warmstate.api.logs import log_to_stderr
from warmstate.api.processes.coordinator import Coordinator
from warmstate.api.processes.pool import ApiPool
from warmstate.api.processes.settings import ApiSettings
from warmstate.api.serving.listener import listen, unavailable
from warmstate.api.serving.shutdown import Shutdown, interrupt_on_signals
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.hub import open_model
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.weights.safetensors import SafetensorsSource
from warmstate.runtime.parallel.degrees import check_degree, check_gpus
from warmstate.runtime.scheduling.router import Routing
from warmstate.runtime.sizes import format_size
from warmstate.runtime.worker.sizing import fit_config

if TYPE_CHECKING:  # it imports ray, which must wait for the session
    from warmstate.actors.cluster import Cluster

PRIVATE_CPUS_PER_RANK = 0.01  # a private Ray only launches: `threads` is what divides the cores

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@dataclass(frozen=True)
class ServerConfig:
    model: str
    host: str
    port: int
    num_ranks: int
    num_api_processes: int
    routing: Routing
    ray_address: str | None
    served_model_name: str | None
    chat_template: str | None
    default_chat_template_kwargs: dict[str, Any]
    allow_special_tokens: bool
    stream_tool_arguments: bool
    api_key: str | None
    max_queued_requests: int
    log_requests: bool
    placement_timeout: float
    heartbeat_timeout: float
    drain_timeout: float


def run_server(server: ServerConfig, engine: EngineConfig) -> None:
    interrupt_on_signals()
    log_to_stderr(server.log_requests)
    with listen(server.host, server.port) as listener, contextlib.ExitStack() as stack:
        with unavailable(listener):
            spec = open_model(server.model)
            SafetensorsSource(spec)  # finds a missing or truncated shard
            settings = _api_settings(server, spec)
            settings.load_template()  # finds a bad tokenizer or template
            plan = _plan(server, engine, spec)
            cpus, gpus = plan.cpus_per_rank * plan.num_ranks, plan.gpus_per_rank * plan.num_ranks
            watchdog = stack.enter_context(
                ray_session(server.ray_address, math.ceil(cpus), gpus, plan.heartbeat_timeout)
            )
            interrupt_on_signals()  # Ray has put in a handler of its own
            from warmstate.actors.cluster import Cluster

            loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            cluster = Cluster(plan)
            pool = ApiPool(settings, listener, server.num_api_processes, server.heartbeat_timeout)
            loop.run(_start(cluster, pool, Coordinator(settings.name, cluster, pool), watchdog))

        async def serve() -> None:
            shutdown = Shutdown(pool, cluster, server.drain_timeout)
            with shutdown.armed(watchdog):
                await pool.serve(cluster.capacity)
                _announce(settings, cluster, *listener.getsockname()[:2])
                await shutdown.run()

        gc.freeze()
        loop.run(serve())


def _api_settings(server: ServerConfig, spec: ModelSpec) -> ApiSettings:
    return ApiSettings(
        name=server.served_model_name or server.model,
        created=int(time.time()),
        spec=spec,
        num_ranks=server.num_ranks,
        chat_template=server.chat_template,
        default_chat_template_kwargs=server.default_chat_template_kwargs,
        allow_special_tokens=server.allow_special_tokens,
        stream_tool_arguments=server.stream_tool_arguments,
        api_key=server.api_key,
        max_queued_requests=server.max_queued_requests,
        log_requests=server.log_requests,
    )


def _plan(server: ServerConfig, engine: EngineConfig, spec: ModelSpec) -> Plan:
    degrees = check_degree(spec, engine.tensor_parallel_size)
    cpus: float = engine.threads or engine.tensor_parallel_size
    if not server.ray_address:
        engine, cpus = _fit_this_host(engine, spec, server.num_ranks, degrees), PRIVATE_CPUS_PER_RANK
    timeouts = server.placement_timeout, server.heartbeat_timeout, server.drain_timeout
    return Plan(spec, engine, server.num_ranks, cpus, server.routing, *timeouts, degrees=degrees)


async def _start(cluster: "Cluster", pool: ApiPool, coordinator: Coordinator, watchdog: RayWatchdog) -> None:
    """Starts the ranks and the API processes side by side."""
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Loading", total=1)
        with watchdog.on_loss(lambda cause: bar.stop()):  # or the terminal would be left without a cursor
            ranks = cluster.start(lambda share: bar.update(task, completed=share))
            await asyncio.gather(ranks, pool.load(coordinator.handlers()))
    cluster.publish_to(pool.follow)


def _announce(settings: ApiSettings, cluster: "Cluster", address: str, port: int) -> None:
    workers = cluster.workers
    warnings = [warning for worker in workers for warning in worker.warnings]
    if not (settings.api_key or ipaddress.ip_address(address).is_loopback):
        warnings.append(f"listening on {address} with no --api-key: anyone who can reach it may use it")
    for warning in dict.fromkeys(warnings):
        console.print(f"warning: {warning}", style="yellow")
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    cache = format_size(cluster.capacity.layout.budget_bytes)
    shards, backend = cluster.capacity.layout.shards, workers[0].backend
    rank = backend if shards == 1 else f"({shards} x {backend})"
    console.print(f"Serving {settings.name} at {url} on {len(workers)} x {rank}, each with {cache} of cache")


def _fit_this_host(engine: EngineConfig, spec: ModelSpec, num_ranks: int, degrees: tuple[int, ...]) -> EngineConfig:
    fitted = fit_config(engine, spec, num_ranks, before_launch=True)
    if fitted.device == "cuda":
        check_gpus(torch.cuda.device_count(), num_ranks, engine.tensor_parallel_size, degrees)
    return replace(engine, device=fitted.device, disk_cache=fitted.disk_cache)  # the actors have another home
