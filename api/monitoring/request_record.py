"""What is remembered of one request. None of it is text from a prompt or a reply."""

import time
from dataclasses import dataclass, field

CLIENT_LEFT = 499  # nginx's status for it


@dataclass(slots=True)
class RequestRecord:
    id: str
    route: str
    status: int | None = None  # that of its error, even if a stream had begun with 200
    code: str | None = None  # its error's, or else that error's type
    param: str | None = None  # the field that the error blames
    finish: list[str] = field(default_factory=list)  # each reason once
    ranks: list[int] = field(default_factory=list)  # in order of first appearance
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    first_token_seconds: float | None = None
    seconds: float = 0
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        """The log line, in logfmt. What the request never came to is left out."""
        fields = {
            "id": self.id,
            "route": self.route,
            "status": self.status,
            "code": self.code,
            "param": self.param,
            "finish": ",".join(self.finish) or None,
            "rank": ",".join(map(str, self.ranks)) or None,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "first_token_ms": None if self.first_token_seconds is None else round(1000 * self.first_token_seconds, 1),
            "total_ms": round(1000 * self.seconds, 1),
        }
        return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
