"""A trace in memory, and the stand-in tokens that have its prefixes in common."""

from array import array
from collections.abc import Hashable
from typing import NamedTuple

from warmstate.cache.ops import SaveKind


class RecordedReply(NamedTuple):
    blocks: list[int]  # the whole blocks of prompt and reply together, beyond those of the prompt
    end: Hashable  # names all that the sequence computed


class TraceRecord(NamedTuple):
    seconds: float
    input_length: int
    output_length: int
    blocks: list[int]  # numbered from 1, the last perhaps partial; equal numbers mean equal prefixes
    # Only a server's own recording has these.
    reply: RecordedReply | None = None
    continues: Hashable | None = None  # the end of the earlier reply that the prompt starts with
    hints: tuple[tuple[int, SaveKind], ...] = ()
    priority: int = 0
    is_scored: bool = False

    @property
    def computed_length(self) -> int:
        """The last token of a reply is never fed."""
        return self.input_length + max(0, self.output_length - 1)


class Trace:
    """In stand-in tokens a block is zeros and then its number, so that a reply can end inside one."""

    def __init__(self, records: list[TraceRecord], block_size: int) -> None:
        self.records = sorted(records, key=lambda record: record.seconds)
        self.block_size = block_size
        self._continued = {record.continues for record in records}

    def prompt_ids(self, record: TraceRecord) -> "array[int]":
        ids = self._spell(record.blocks, record.input_length)
        if not record.reply:
            ids[-1] = record.blocks[-1]
        return ids

    def reply_ids(self, record: TraceRecord) -> "array[int] | None":
        """The tokens of a recorded reply. Unless a later prompt continues it, it ends like no other."""
        if not record.reply:
            return None
        whole_blocks = record.blocks[: record.input_length // self.block_size] + record.reply.blocks
        ids = self._spell(whole_blocks, record.computed_length)[record.input_length :]
        if ids and ids[-1] == 0 and record.reply.end not in self._continued:
            ids[-1] = -1
        ids.append(0)
        return ids

    def ceiling(self) -> int:
        """The prompt tokens that one cache with endless memory could reuse."""
        seen: set[int] = set()
        ends: dict[Hashable, int] = {}
        total = 0
        for record in self.records:
            shared = max(self.block_size * len(seen.intersection(record.blocks)), ends.get(record.continues, 0))
            total += min(shared, record.input_length - 1)
            seen.update(record.blocks)
            if record.reply:
                seen.update(record.reply.blocks)
                ends[record.reply.end] = record.computed_length
        return total

    def _spell(self, blocks: list[int], length: int) -> "array[int]":
        size = self.block_size
        ids = array("i", [0]) * length
        ids[size - 1 :: size] = array("i", blocks[: length // size])
        return ids
