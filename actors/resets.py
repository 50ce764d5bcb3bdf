"""Resets the ranks' caches, and keeps what a reset could not delete from being used after a restart.

A rank that fails to delete the disk's entries shuns them for the rest of its life. Its successor
knows nothing of that, and may be on another host, so the record is kept here, by host.
"""

import asyncio
from collections.abc import Collection

from warmstate.actors.peer import LostError
from warmstate.actors.replica import Replica
from warmstate.actors.subscription import UnavailableError
from warmstate.cache.tiers.messages import describe_failed_reset


class Resets:
    def __init__(self, has_disk: bool) -> None:
        self._has_disk = has_disk
        self._count = 0
        self._cleared_by: dict[str, int] = {}  # for each node, the latest reset that emptied its folder
        self._nodes: dict[int, str] = {}  # where each rank last served

    async def reset(self, replicas: Collection[Replica]) -> None:
        """Resets the ranks that serve. Raises UnavailableError if entries may be left on a disk."""
        self._count += 1
        count, nodes = self._count, dict(self._nodes)
        causes = await asyncio.gather(*map(_reset_rank, replicas))
        failures = {replica.placement.node: cause for replica, cause in zip(replicas, causes, strict=True) if cause}
        asked = {replica.placement.node for replica in replicas}
        for node in asked - failures.keys():
            self._note_cleared(node, count)
        for number, node in nodes.items():
            if node not in asked:
                failures[node] = f"rank {number} is restarting"
        if failures and self._has_disk:
            raise UnavailableError(describe_failed_reset("; ".join(dict.fromkeys(failures.values()))))

    async def catch_up(self, replica: Replica) -> None:
        """Repeats the latest reset on a rank that is about to serve, unless its host's folder has had it."""
        node = replica.placement.node
        tried = self._cleared_by.get(node, 0)
        while replica.info.capacity.has_disk_cache and tried < self._count:  # another may come meanwhile
            tried = self._count
            if await replica.call("reset") is None:
                self._note_cleared(node, tried)
        self._nodes[replica.number] = node

    def _note_cleared(self, node: str, count: int) -> None:
        self._cleared_by[node] = max(count, self._cleared_by.get(node, 0))


async def _reset_rank(replica: Replica) -> str | None:
    """Resets one rank. Returns the cause if it may have left entries on disk."""
    try:
        cause: str | None = await replica.call("reset")
    except LostError as error:
        return f"rank {replica.number} {error}"
    return cause
