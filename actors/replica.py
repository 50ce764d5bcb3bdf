"""One life of a rank and its worker, as the API process sees it."""

import contextlib
import uuid
from collections.abc import Callable

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmstate.actors.channel import Channel
from warmstate.actors.placement import Placement
from warmstate.actors.plan import Plan
from warmstate.actors.rank import RankActor
from warmstate.actors.remote import Remote, spawn_actor
from warmstate.actors.tasks import background
from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.request import Output

STARTING_PATIENCE_SECONDS = 300  # imports block an actor's event loop, and may come over a slow disk

Deliver = Callable[["Replica", list[Output]], None]


class Replica(Remote):
    def __init__(self, plan: Plan, number: int, placement: Placement) -> None:
        self.number = number
        self.placement = placement
        self.epoch = uuid.uuid4().hex
        strategy = PlacementGroupSchedulingStrategy(placement.group)
        super().__init__(spawn_actor(RankActor, strategy, number, self.epoch, plan.gpus_per_rank, plan.worker_class))
        self._plan = plan
        self._watching = background(self.watch(STARTING_PATIENCE_SECONDS))

    async def start(self, config: EngineConfig, deliver: Deliver, is_restart: bool) -> None:
        self.info: WorkerInfo
        self.info, address = await self.call("start", self._plan.spec, config, is_restart)
        self._channel = await Channel.connect(address)
        self._watching.cancel()
        self._watching = background(self.watch(self._plan.heartbeat_timeout))
        relay = background(self._relay(deliver))
        self.lost.add_done_callback(lambda _: relay.cancel())

    def abort(self, request_ids: list[str]) -> None:
        if request_ids:
            self._channel.send(request_ids)

    async def _relay(self, deliver: Deliver) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    deliver(self, await self._channel.receive())
        finally:
            self._channel.close()
            self.lose("died")
