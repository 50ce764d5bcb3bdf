"""A response of server-sent events, ended as OpenAI ends its own."""

import asyncio
import json
import time
from types import TracebackType
from typing import Self

from starlette.types import Send

KEEP_ALIVE_SECONDS = 15.0
HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}


class EventStream:
    """Fills a silence with comments, so that no proxy takes a long queue or prefill for a dead connection."""

    def __init__(self, send: Send, headers: dict[str, str], keep_alive_seconds: float = KEEP_ALIVE_SECONDS) -> None:
        self._send = send
        self._headers = [(name.encode(), value.encode()) for name, value in (HEADERS | headers).items()]
        self._keep_alive_seconds = keep_alive_seconds
        self._written_at = time.monotonic()

    async def __aenter__(self) -> Self:
        await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
        self._keeper = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None
    ) -> None:
        self._keeper.cancel()
        if error is None:
            await self._write("data: [DONE]", more=False)

    async def event(self, data: object) -> None:
        await self._write(f"data: {json.dumps(data)}")

    async def _write(self, line: str, more: bool = True) -> None:
        self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": f"{line}\n\n".encode(), "more_body": more})

    async def _keep_alive(self) -> None:
        while True:
            if (left := self._written_at + self._keep_alive_seconds - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self._write(": keep-alive")
