"""How a checkpoint goes from one rank to another: the ranks agree, and their workers carry the bytes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from warmstate.actors.tasks import background
from warmstate.cache.hashing import HashedTokens
from warmstate.cache.ops import CachedSequence
from warmstate.cache.tiers.messages import Answer, Inquiry, Move, MoveResult, Notice, Place
from warmstate.runtime.scheduling.scheduler import Scheduler

# These only back up the supervisor, which ends a hung rank and so fails the calls to it.
INQUIRY_SECONDS = 120
LOAN_SECONDS = 60
POLL_SECONDS = 0.01


class Lender:
    def __init__(self, scheduler: Scheduler, advance: Callable[[], None]) -> None:
        self._scheduler, self._advance = scheduler, advance

    async def lendable(self, tokens: HashedTokens) -> int:
        asker, deadline = CachedSequence(tokens=tokens), time.monotonic() + INQUIRY_SECONDS / 2
        while (length := self._scheduler.lendable(asker)) is None and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        return self._scheduler.tiers.lendable(tokens) if length is None else length

    def lend(self, tokens: HashedTokens) -> tuple[int, Place] | None:
        """A loan is called in after a while, since its borrower may die."""
        if loan := self._scheduler.tiers.lend(tokens):
            asyncio.get_running_loop().call_later(LOAN_SECONDS, self.take_back, loan[0])
        return loan

    def take_back(self, loan: int) -> bool:
        was_out = self._scheduler.tiers.give_back(loan)
        self._advance()
        return was_out


class Borrower:
    def __init__(self, worker: Any, hear: Callable[[Notice], None]) -> None:
        self._worker, self._hear = worker, hear
        self.peers: dict[int, Any] = {}  # the router names them along with requests

    def submit(self, order: Inquiry | Move) -> None:
        background(self._inquire(order) if isinstance(order, Inquiry) else self._borrow(order))

    async def _inquire(self, inquiry: Inquiry) -> None:
        try:
            answer = Answer(
                inquiry.id, await _within(INQUIRY_SECONDS, self.peers[inquiry.rank].lendable, inquiry.tokens)
            )
        except (RayError, TimeoutError):
            answer = Answer(inquiry.id, 0, "the other rank was lost")
        self._hear(answer)

    async def _borrow(self, move: Move) -> None:
        peer, started = self.peers[move.source.rank], time.perf_counter()
        result = MoveResult(move.id, error="the other rank was lost")
        with contextlib.suppress(RayError, TimeoutError):
            loan, place, their_worker = await _within(LOAN_SECONDS, peer.lend, move.tokens)
            if place:
                # No time limit here: the target must not be freed while our worker may still write to it.
                num_bytes = await self._worker.pull.remote(move._replace(source=place), their_worker, LOAN_SECONDS)
                if not await _within(LOAN_SECONDS, peer.take_back, loan):
                    result = MoveResult(move.id, error="the other rank called in its loan")
                elif num_bytes is not None:
                    result = MoveResult(move.id, num_bytes, time.perf_counter() - started)
            else:
                result = MoveResult(move.id, error="the other rank had evicted a checkpoint that it offered")
        self._hear(result)


async def _within(seconds: float, method: Any, *arguments: object) -> Any:
    return await asyncio.wait_for(method.remote(*arguments), seconds)
