"""uvicorn, as an API process runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from warmstate.api.serving.wire import WiredProtocol

IDLE_SECONDS = 75  # longer than clients keep an idle connection, or one would be closed as it is used again


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=WiredProtocol,
                log_level="warning",
                access_log=False,
                ws="none",
                lifespan="off",
                timeout_keep_alive=IDLE_SECONDS,
            )
        )

    def start(self, listener: socket.socket) -> None:
        self._serving = asyncio.create_task(self.serve([listener]))

    async def drain(self) -> None:
        """Takes no more connections, and returns once the open replies have ended."""
        self.should_exit = True
        await self._serving

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Captures none. The main process takes them, and says when to drain."""
        yield
