"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response

from warmstate.api.generation import Choice, Generation, finite
from warmstate.api.schemas import MAX_SEQUENCES, CompletionBody, Json
from warmstate.api.service import Served, Service
from warmstate.api.serving.guards import StrictRoute
from warmstate.cache.ops import SaveKind
from warmstate.runtime.detokenizer import Detokenizer
from warmstate.runtime.errors import RequestError
from warmstate.runtime.request import Output, Request, TokenLogprob
from warmstate.runtime.tokenizer import Tokenizer

router = APIRouter(route_class=StrictRoute)
DEFAULT_MAX_TOKENS = 16


@router.post("/v1/completions")
async def completions(body: CompletionBody, service: Served) -> Response:
    return Generation(service, body, await service.prepare(_choices, body))


def prompts_of(body: CompletionBody) -> list[str | list[int]]:
    prompt: Any = body.prompt
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def _choices(service: Service, body: CompletionBody) -> list[list[Choice]]:
    intake, prompts = service.intake, prompts_of(body)
    if len(prompts) * body.n > MAX_SEQUENCES:
        raise RequestError(f"prompts times n is over the limit of {MAX_SEQUENCES}", "prompt")
    scoring = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    params = service.sampling(body, DEFAULT_MAX_TOKENS, **scoring)
    grammar = service.grammars.write(body.response_format.wanted_schema())
    hints = tuple((offset, SaveKind.BREAKPOINT) for offset in body.cache_breakpoints)
    groups: list[list[Choice]] = []
    for prompt in prompts:
        tokens = intake.prompt(prompt, body.cache_salt)
        if max(body.cache_breakpoints, default=0) > len(tokens):
            raise RequestError(f"a breakpoint lies past the prompt's {len(tokens)} tokens", "cache_breakpoints")
        echo = "" if not body.echo else prompt if isinstance(prompt, str) else intake.tokenizer.decode(prompt)
        requests = intake.requests(tokens, params, body.n, grammar, hints)
        groups.append([TextChoice(request, intake.tokenizer, echo) for request in requests])
    return groups


class TextChoice(Choice):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def __init__(self, request: Request, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(request, Detokenizer(tokenizer, request))
        self._tokenizer = tokenizer
        self._echo = echo
        self._offset = 0

    def delta(self, output: Output, text: str, first: bool) -> Json:
        params, logprobs = self.request.params, None
        if first and params.prompt_logprobs is not None:
            # What the tokenizer put before the text, such as a start token, is not in the echo.
            self._offset = min(0, len(self._echo) - sum(map(self._width, self.request.prompt.ids)))
            ids = [*self.request.prompt.ids, *output.token_ids]
            logprobs = self._logprobs(ids, [None, *output.prompt_logprobs, *output.logprobs])
        elif params.logprobs is not None:
            logprobs = self._logprobs(output.token_ids, output.logprobs)
        return {"text": self._echo * first + text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def whole(self, deltas: list[Json]) -> Json:
        logprobs = deltas[0]["logprobs"]
        if logprobs:
            logprobs = {key: [item for delta in deltas for item in delta["logprobs"][key]] for key in logprobs}
        text = "".join(delta["text"] for delta in deltas)
        return {"text": text, "logprobs": logprobs, "finish_reason": deltas[-1]["finish_reason"]}

    def _logprobs(self, ids: Sequence[int], scores: Sequence[TokenLogprob | None]) -> Json:
        offsets = []
        for token in ids:
            offsets.append(max(0, self._offset))
            self._offset += self._width(token)
        return {
            "tokens": [self._name(token) for token in ids],
            "token_logprobs": [finite(score.logprob) if score else None for score in scores],
            "top_logprobs": [self._top(t, score) if score else None for t, score in zip(ids, scores, strict=True)],
            "text_offset": offsets,
        }

    def _width(self, token: int) -> int:
        """How many characters begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))

    def _top(self, token: int, score: TokenLogprob) -> dict[str, float]:
        return {self._name(other): finite(logprob) for other, logprob in [*score.top, (token, score.logprob)]}

    def _name(self, token: int) -> str:
        """Pieces of a character are spelt as bytes, so that no two tokens share a key."""
        piece = self._tokenizer.token_bytes(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
