"""Errors whose message is meant for the user, in one line."""


class StartupError(Exception):
    """The model or the settings cannot be served."""


class RequestError(ValueError):
    """The request is malformed or past a limit. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
