"""POST /v1/chat/completions."""

import uuid
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response

from warmstate.api.chat.parser import ReplyParser
from warmstate.api.chat.template import THINK_CLOSE, THINK_OPEN
from warmstate.api.chat.tools import CALL_CLOSE, CALL_OPEN, Call, parameter_schemas
from warmstate.api.generation import Choice, Generation, finite
from warmstate.api.schemas import ChatBody, Json, NamedTool, ToolSubset
from warmstate.api.service import Served, Service
from warmstate.api.serving.guards import StrictRoute
from warmstate.runtime.detokenizer import Detokenizer
from warmstate.runtime.errors import RequestError
from warmstate.runtime.request import Output, Request
from warmstate.runtime.tokenizer import Tokenizer

router = APIRouter(route_class=StrictRoute)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, service: Served) -> Response:
    return Generation(service, body, [await service.prepare(_choices, body)])


def _choices(service: Service, body: ChatBody) -> list[Choice]:
    intake, tokenizer = service.intake, service.intake.tokenizer
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    params = service.sampling(body, None, logprobs=body.top_logprobs if body.logprobs else None)
    tools, forced = _callable_tools(body)
    schema = body.response_format.wanted_schema()
    if body.tools and not tools and (opener := tokenizer.added_token_id(CALL_OPEN)) is not None:
        # The tools stay in the prompt, so that its cached prefix does too.
        params = replace(params, logit_bias={**params.logit_bias, opener: -100})

    chat = service.template.render(body, intake.max_length)
    grammar = service.grammars.write(
        None if forced else schema,
        tools if forced or schema is not None else None,
        service.template.tool_format,
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool),
        after_thinking=chat.opens_thinking,
    )
    requests = intake.requests(intake.prompt(chat.token_ids, body.cache_salt), params, body.n, grammar, chat.hints)
    parser = partial(ReplyParser, chat.opens_thinking, chat.may_think, tools, isinstance(body.tool_choice, ToolSubset))
    return [ChatChoice(request, tokenizer, parser(), body.parallel_tool_calls) for request in requests]


def _callable_tools(body: ChatBody) -> tuple[dict[str, Json] | None, bool]:
    """The tools that the reply may call, and whether it must call one."""
    tools = parameter_schemas(body.tools)
    match body.tool_choice:
        case NamedTool(function=function):
            names, forced = [function.name], True
        case ToolSubset(allowed_tools=allowed):
            names, forced = [tool.function.name for tool in allowed.tools], allowed.mode == "required"
        case mode:
            names, forced = [] if mode == "none" else list(tools), mode == "required"
    if unknown := [name for name in names if name not in tools]:
        raise RequestError(f"tool_choice names {unknown[0]!r}, which is not in tools", "tool_choice")
    if forced and not names:
        raise RequestError("tool_choice is 'required', but there are no tools", "tool_choice")
    return {name: tools[name] for name in names} or None, forced


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, request: Request, tokenizer: Tokenizer, parser: ReplyParser, parallel: bool) -> None:
        tags = (tokenizer.added_token_id(tag) for tag in (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE))
        super().__init__(request, Detokenizer(tokenizer, request, frozenset(t for t in tags if t is not None)))
        self._tokenizer = tokenizer
        self._parser = parser
        self._parallel = parallel
        self._num_calls = 0

    def delta(self, output: Output, text: str, first: bool) -> Json:
        parsed = self._parser.feed(text, last=output.finish_reason is not None)
        calls = [self._call(call) for call in parsed.calls if self._parallel or not self._num_calls]
        # Clients look for reasoning under either name.
        fields = {"reasoning": parsed.reasoning, "reasoning_content": parsed.reasoning, "content": parsed.content}
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        delta |= {key: value for key, value in (fields | {"tool_calls": calls}).items() if value}
        logprobs = [
            self._logprob(token, score.logprob) | {"top_logprobs": [self._logprob(*other) for other in score.top]}
            for token, score in zip(output.token_ids, output.logprobs, strict=False)
        ]
        return {
            "delta": delta,
            "logprobs": None if self.request.params.logprobs is None else {"content": logprobs},
            "finish_reason": "tool_calls"
            if self._num_calls and output.finish_reason == "stop"
            else output.finish_reason,
        }

    def whole(self, deltas: list[Json]) -> Json:
        reasoning, content = ("".join(d["delta"].get(key, "") for d in deltas) for key in ("reasoning", "content"))
        calls = [call for d in deltas for call in d["delta"].get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        logprobs = deltas[0]["logprobs"] and {"content": [item for d in deltas for item in d["logprobs"]["content"]]}
        return {"message": message, "logprobs": logprobs, "finish_reason": deltas[-1]["finish_reason"]}

    def _call(self, call: Call) -> Json:
        self._num_calls += 1
        identity = {"index": self._num_calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}"}
        return identity | {"type": "function", "function": call._asdict()}

    def _logprob(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(token)
        return {"token": piece.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(piece)}
