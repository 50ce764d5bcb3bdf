"""How the server stops."""

import asyncio
import signal
import socket
import threading
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from warmstate.actors.ray_watchdog import RayWatchdog

if TYPE_CHECKING:  # it imports ray, which must wait for the session
    from warmstate.actors.cluster import Cluster

HURRIED_SECONDS = 2  # what replies get after Ctrl-C, and clients to take their last bytes
IDLE_SECONDS = 75  # longer than clients keep an idle connection, or one would be closed as it is used again


class DrainingServer(uvicorn.Server):
    """Stops taking requests, gives open replies time to finish, and ends the rest with an error.

    The disk cache then gets as long again for its last writes. A second signal cuts both short.
    If Ray is lost, replies get no time: they end at once, with the cause.
    """

    def __init__(self, app: ASGIApp, cluster: "Cluster", drain_seconds: float, watchdog: RayWatchdog) -> None:
        super().__init__(
            uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", timeout_keep_alive=IDLE_SECONDS)
        )
        self._cluster = cluster
        self._drain_seconds = drain_seconds
        self._watchdog = watchdog

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        loop, has_ended = asyncio.get_running_loop(), threading.Event()

        def on_loss(cause: str) -> None:
            loop.call_soon_threadsafe(self._give_up, cause)
            has_ended.wait()

        try:
            with self._watchdog.on_loss(on_loss):
                await super().serve(sockets)
        finally:
            has_ended.set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._drain_seconds = 0
        elif sig != signal.SIGTERM:
            self._drain_seconds = min(self._drain_seconds, HURRIED_SECONDS)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        await self._allow_time(closing)
        self._cluster.shut_down()
        await asyncio.wait([closing], timeout=HURRIED_SECONDS)
        await self._allow_time(asyncio.create_task(self._cluster.flush()))

    def _give_up(self, cause: str) -> None:
        self._cluster.give_up(cause)
        self._drain_seconds = 0
        self.should_exit = True

    async def _allow_time(self, work: asyncio.Task[None]) -> None:
        clock = asyncio.get_running_loop().time
        started = clock()
        while not work.done() and clock() < started + self._drain_seconds:
            await asyncio.wait([work], timeout=0.1)


def interrupt_on_signals() -> None:
    """Until the server runs, the first signal unwinds through the clean-up."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, interrupt)


def ignore_signals() -> None:
    """Nothing may cut the clean-up short."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
