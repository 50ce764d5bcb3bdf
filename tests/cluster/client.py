"""What the test asks of the server, from the launcher's machine."""

import json
import secrets
import threading
from dataclasses import dataclass
from typing import Any

import httpx

REPLY_SECONDS = 120


@dataclass(frozen=True)
class Reply:
    rank: int
    text: str
    cached_tokens: int


def new_prompt() -> str:
    return secrets.token_hex(100)


class Client:
    def __init__(self, address: str, key: str) -> None:
        self.url, self.key = f"http://{address}:8000", key
        headers = {"Authorization": f"Bearer {key}"}
        self._http = httpx.Client(base_url=self.url, headers=headers, timeout=REPLY_SECONDS, trust_env=False)

    def ranks(self) -> dict[int, Any]:
        """The stats of each rank that serves."""
        ranks = self._http.get("/v1/cache/stats").raise_for_status().json()["ranks"]
        return {rank["dp_rank"]: rank for rank in ranks}

    def complete(self, prompt: str) -> Reply:
        response = self._http.post("/v1/completions", json=_body(prompt, 16)).raise_for_status()
        reply = response.json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Reply(int(response.headers["x-warmstate-rank"]), reply["choices"][0]["text"], cached)

    def stream(self, tokens: int, started: threading.Event) -> bool:
        """False if the server would not begin. Once it has, it must give every token."""
        body = _body(new_prompt(), tokens) | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            response = self._http.send(self._http.build_request("POST", "/v1/completions", json=body), stream=True)
        except httpx.TransportError:
            return False
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            response.close()
            return False
        started.set()
        events = [line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")]
        usage = json.loads(events[-2]).get("usage") or {}
        assert usage.get("completion_tokens") == tokens, f"a stream was cut short: {events[-2:]}"
        return True


def _body(prompt: str, tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
