"""Keeps a record of each generation request, however it ends, and logs any other request that fails."""

from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmstate.api.monitoring.monitor import Monitor
from warmstate.api.monitoring.request_record import CLIENT_LEFT, RequestRecord

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
MAX_PATH_CHARACTERS = 100


class Recording:
    """Middleware that opens and ends `scope["record"]`. A request that gets to generate fills in the rest."""

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = quote(scope["path"][:MAX_PATH_CHARACTERS], errors="replace")
        record = scope["record"] = RequestRecord(scope["request_id"], path)
        status = None

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                record.status = record.status or status
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note_status)
        except Exception:
            record.status = 500
            raise
        finally:
            record.status = record.status or CLIENT_LEFT
            if scope["method"] == "POST" and path in ROUTES:
                self._monitor.end(record)
            elif record.code:
                self._monitor.log_refusal(record)
