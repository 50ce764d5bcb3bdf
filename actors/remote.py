"""An actor that may die or hang.

Ray fails the calls of a dead actor, but those of a stopped one wait for ever, and a call that was
sent cannot be taken back. So callers wait for the answer or for the actor to be given up.
"""

import asyncio
import contextlib
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

BEAT_SECONDS = 2
MAX_CALLS = 1 << 20  # at Ray's 1,000, calls that wait for a hung peer would shut out the heartbeat


class LostError(Exception):
    """The actor has been given up. A call may or may not have reached it."""


def spawn_actor(cls: type, strategy: object, *arguments: object, num_gpus: int = 0) -> Any:
    """Starts an actor. It asks for no cores, since its placement group, if any, has reserved them."""
    remote: Any = ray.remote(cls)
    options = {"num_cpus": 0, "num_gpus": num_gpus, "scheduling_strategy": strategy, "max_concurrency": MAX_CALLS}
    return remote.options(**options).remote(*arguments)


class Remote:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # with the cause

    def lose(self, why: str) -> None:
        if not self.lost.done():
            self.lost.set_result(why)

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls one of the actor's methods. Raises what that raised, or LostError."""
        if not self.lost.done():
            answer = asyncio.wrap_future(getattr(self.handle, method).remote(*arguments).future())
            try:
                await self.unless_lost(answer)
                if not answer.cancelled():
                    return answer.result()
            except RayError as error:
                cause: BaseException = error
                while isinstance(cause, RayTaskError):
                    cause = cause.cause
                if not isinstance(cause, RayError):
                    raise cause from error
                self.lose("died")
        raise LostError(self.lost.result())

    async def unless_lost(self, work: asyncio.Future[Any]) -> None:
        """Waits for `work`, which is cancelled if the actor is lost first."""
        try:
            await asyncio.wait([work, self.lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()

    async def watch(self, patience: float) -> None:
        """Calls the actor's `beat` until it is lost, and gives it up after `patience` seconds of silence."""
        while not self.lost.done():
            beat = asyncio.create_task(self._beat())
            # Silence is counted in short waits, so that a pause of this process is not held against it.
            for _ in range(10):
                await asyncio.wait([beat], timeout=patience / 10)
            if not beat.done():
                self.lose(f"was silent for {patience:g} s")
            await asyncio.wait([self.lost], timeout=BEAT_SECONDS)

    async def kill(self) -> None:
        self.lose("was ended")
        with contextlib.suppress(RayError):  # it is given up either way
            await asyncio.to_thread(ray.kill, self.handle)

    async def _beat(self) -> None:
        with contextlib.suppress(LostError):
            await self.call("beat")
