"""A client that takes little CPU itself: it keeps its connections, and parses nothing but a stream's end."""

import asyncio
import json
from typing import Any, Self
from urllib.parse import urlsplit

END_OF_STREAM = b"\r\n0\r\n\r\n"


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.num_events = 0

    @classmethod
    async def open(cls, url: str) -> Self:
        address = urlsplit(url)
        return cls(*await asyncio.open_connection(address.hostname, address.port, limit=1 << 24))

    async def chat(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Streams a reply of one token, and returns its usage."""
        await self.ask(fields, 1)
        stream = await self._reader.readuntil(END_OF_STREAM)
        last = json.loads(b"{" + stream.rpartition(b"data: {")[2].partition(b"\n")[0])
        if last.get("usage", {}).get("completion_tokens") != 1:
            raise RuntimeError(f"asked for a token, and the stream ended with {last}")
        return last["usage"]

    async def ask(self, fields: dict[str, Any], tokens: int) -> None:
        """Begins a stream of exactly this many tokens."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(fields | streaming | {"max_tokens": tokens, "ignore_eos": True}).encode()
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self._writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        status = await self._reader.readline()
        if b" 200 " not in status:
            raise RuntimeError(f"the server said {status + await self._reader.read(1000)!r}")

    async def count_events(self) -> None:
        """Reads the stream until the connection is closed."""
        while data := await self._reader.read(1 << 16):
            self.num_events += data.count(b"data: {")

    def close(self) -> None:
        self._writer.close()
