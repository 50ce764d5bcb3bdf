"""Every failure, in OpenAI's error shape."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from warmstate.actors.subscription import OverloadedError, UnavailableError
from warmstate.runtime.errors import RequestError

MAX_MESSAGE_CHARACTERS = 1000


class GenerationError(Exception):
    """The engine gave up on a request that it had accepted."""


EXPECTED = (RequestError, RequestValidationError, HTTPException, UnavailableError, GenerationError)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message, param = 503, str(error), None
    match error:
        case RequestError():
            status, param = 400, error.param
        case RequestValidationError():
            status, (message, param) = 400, _first_fault(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case OverloadedError():
            status = 429
        case GenerationError():
            status = 422
        case _ if not isinstance(error, UnavailableError):
            status, message = 500, "an internal error, which the server's log describes"
    kinds = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
    code = "context_length_exceeded" if "maximum context length" in message else None
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return status, {"error": {"message": message[:MAX_MESSAGE_CHARACTERS], "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None)
    return json_response(body, status, headers)


def handle_errors(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (*EXPECTED, Exception):  # the unexpected are raised again once answered, and so are logged
        app.add_exception_handler(kind, handler)


def _first_fault(error: RequestValidationError) -> tuple[str, str | None]:
    faults = error.errors()
    for fault in faults:
        if isinstance(cause := fault.get("ctx", {}).get("error"), RequestError):
            return str(cause), cause.param
    # Of a union's complaints, the deepest comes from the member that the client meant.
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    path = [str(part) for part in fault["loc"][1:] if "[" not in str(part) and part not in ("str", "int")]
    return f"{'.'.join(path) or 'the body'}: {fault['msg']}", path[0] if path else None
