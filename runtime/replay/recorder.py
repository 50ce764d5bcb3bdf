"""Writes a server's traffic as a trace: lengths, times, and hashes under a key that is never stored."""

import hashlib
import json
import logging
import os
import secrets
import threading
from pathlib import Path
from queue import Full, Queue
from typing import NamedTuple, Self

from cachetools import LRUCache

from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.ops import SaveKind
from warmstate.runtime.errors import StartupError
from warmstate.runtime.json_types import Json
from warmstate.runtime.request import Request

log = logging.getLogger(__name__)

ID_BYTES = 4  # a reader tells blocks apart by their parents too, so an id need only differ from its siblings'
MAX_BACKLOG = 4096
MAX_REPLY_ENDS = 1 << 17  # the blocks after which a reply has lately ended
MAX_ENDS_IN_A_BLOCK = 128
CLOSING_SECONDS = 10


class Exchange(NamedTuple):
    """A prompt, and the replies that it got."""

    arrived: float  # in Unix time
    prompt: HashedTokens
    replies: list[list[int]]
    hints: tuple[tuple[int, SaveKind], ...]
    priority: int
    is_scored: bool

    @classmethod
    def of(cls, arrived: float, request: Request, replies: list[list[int]]) -> "Exchange":
        is_scored = request.params.prompt_logprobs is not None
        return cls(arrived, request.prompt, replies, request.hints, request.priority, is_scored)


class TraceRecorder:
    """Appends to the file from a thread of its own. A slow or full disk costs lines, and never a request."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise StartupError(f"cannot write the trace {path}: {error.strerror}") from error
        self._path = path
        self._key = secrets.token_bytes(32)
        self._reply_ends = LRUCache[PrefixHash, list[PrefixKey]](MAX_REPLY_ENDS)  # by their parent
        self._backlog = Queue[Exchange | None](MAX_BACKLOG)
        self._has_warned = False
        self._writer = threading.Thread(target=self._write_all, name="trace", daemon=True)

    def __enter__(self) -> Self:
        self._writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.record(None)
        self._writer.join(CLOSING_SECONDS)

    def record(self, exchange: Exchange | None) -> None:
        """None closes the file."""
        try:
            self._backlog.put_nowait(exchange)
        except Full:
            self._warn("it is written too slowly")

    def _write_all(self) -> None:
        while exchange := self._backlog.get():
            shared = self._describe_prompt(exchange)
            for reply in exchange.replies:
                line = shared | self._describe_reply(exchange.prompt, reply)
                self._write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        os.close(self._file)

    def _write(self, line: bytes) -> None:
        """Writes a whole line or nothing, so that the file stays readable when its disk fills up."""
        try:
            written = os.write(self._file, line)
            if written < len(line):
                os.ftruncate(self._file, os.fstat(self._file).st_size - written)
                self._warn("there is no room for them")
        except OSError as error:
            self._warn(str(error.strerror))

    def _describe_prompt(self, exchange: Exchange) -> Json:
        prompt = exchange.prompt
        line = {
            "timestamp": round(1000 * exchange.arrived),
            "input_length": len(prompt),
            "block_size": prompt.block_size,
            "hash_ids": [self._id(block) for block in prompt.hashes[1:]],
        }
        end = self._deepest_reply_end(prompt)
        optional = {
            "continues": self._id(end.hash) if end else None,
            "hints": exchange.hints,
            "priority": exchange.priority,
            "scored": exchange.is_scored,
        }
        return line | {key: value for key, value in optional.items() if value}

    def _describe_reply(self, prompt: HashedTokens, reply: list[int]) -> Json:
        """Names what the sequence has computed beyond the prompt's whole blocks, and remembers where it ended."""
        computed = prompt.copy()
        computed.extend(reply[:-1])  # the last token is never fed
        end = computed.key(len(computed))
        siblings = [other for other in self._reply_ends.get(end.parent, ()) if other != end]
        self._reply_ends[end.parent] = [*siblings, end][-MAX_ENDS_IN_A_BLOCK:]
        return {
            "output_length": len(reply),
            "reply_hash_ids": [self._id(block) for block in computed.hashes[len(prompt.hashes) :]],
            "end_id": self._id(end.hash),
        }

    def _deepest_reply_end(self, prompt: HashedTokens) -> PrefixKey | None:
        for parent in reversed(prompt.hashes):
            ends = self._reply_ends.get(parent, ())
            shared = [end for end in ends if end.length < len(prompt) and prompt.key(end.length) == end]
            if shared:
                return max(shared, key=lambda end: end.length)
        return None

    def _id(self, prefix: PrefixHash) -> int:
        return int.from_bytes(hashlib.blake2s(prefix, key=self._key, digest_size=ID_BYTES).digest())

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("requests are missing from the trace %s: %s", self._path, cause)
