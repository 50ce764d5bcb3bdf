"""A chat template. Its habits, and the places worth saving at, are found by rendering it."""

import contextlib
import inspect
from bisect import bisect_left
from pathlib import Path
from typing import Literal, NamedTuple

from warmstate.api.chat.messages import departures, normalize
from warmstate.api.schemas import ChatBody, Json
from warmstate.cache.ops import SaveKind
from warmstate.runtime.errors import RequestError, StartupError, first_line
from warmstate.runtime.tokenizer import Tokenizer

ToolFormat = Literal["tags", "json"]
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MARK = "\ue000"  # a private-use character: no real text goes on this way

_USER: Json = {"role": "user", "content": MARK}
_ASSISTANT: Json = {"role": "assistant", "content": MARK}
_CALL: Json = {"id": "call", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_TOOL_ROUND: list[Json] = [
    _ASSISTANT | {"tool_calls": [_CALL]},
    {"role": "tool", "content": MARK, "tool_call_id": "call"},
]


class RenderedChat(NamedTuple):
    token_ids: list[int]
    hints: tuple[tuple[int, SaveKind], ...]
    opens_thinking: bool  # the reply starts inside a think block
    may_think: bool  # the reply may open one itself


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        """`override` is a template's text or the path of a file with it."""
        self._tokenizer = tokenizer
        self._source = _read(override) if override else None
        self._reserved = {*inspect.signature(tokenizer.hf.apply_chat_template).parameters, "messages", "conversations"}
        if override:
            try:
                self._render([_USER], {})
            except RequestError as error:
                raise StartupError(str(error)) from error

        late = self._probe([_USER, _ASSISTANT, {"role": "system", "content": "late rule"}, _USER])
        self._takes_late_system = late.find("late rule") > late.find(MARK)
        self._thinks = THINK_CLOSE in self._probe([_USER, _ASSISTANT | {"reasoning_content": MARK}], prompt=False)
        self._efforts = [effort for effort in EFFORTS if self._probe([_USER], {"reasoning_effort": effort})]
        call = self._probe([_USER, *_TOOL_ROUND])
        self.tool_format: ToolFormat | None = None
        if "<tool_call>" in call:
            self.tool_format = "tags" if "<function=probe>" in call else "json"

    def render(self, body: ChatBody, max_tokens: int) -> RenderedChat:
        messages, options = normalize(body.messages, self._takes_late_system), self._options(body)
        text = self._render(messages, options, body.add_generation_prompt)
        encoding = self._tokenizer.encode(text, max_tokens, add_special_tokens=False)
        spans = encoding.offsets

        def shared_with(future: list[Json]) -> int:
            """One short of the tokens that survive into `future`: the last may merge with what follows."""
            characters = _common_characters(text, self._probe(future, options))
            return bisect_left(spans, True, key=lambda span: span[1] > characters) - 1

        preamble = messages[:1] if messages[0]["role"] == "system" else []
        # In a tool loop these differ: the next round keeps this prompt, and the next user rewrites it.
        futures = [[*messages, _ASSISTANT, _USER]]
        if body.tools or messages[-1]["role"] == "tool":
            futures.append([*messages, *_TOOL_ROUND])
        hints = [(shared_with(future), SaveKind.TURN) for future in futures]
        hints.append((shared_with([*preamble, _USER]), SaveKind.SYSTEM))
        for chat in departures(body.messages, MARK):
            hints.append((shared_with(normalize(chat, self._takes_late_system)), SaveKind.BREAKPOINT))
        ending = text[-64:].rstrip()
        opens = body.add_generation_prompt and ending.endswith(THINK_OPEN)
        return RenderedChat(encoding.ids, tuple(hints), opens, self._thinks and not ending.endswith(THINK_CLOSE))

    def _options(self, body: ChatBody) -> Json:
        if taken := sorted(self._reserved & body.chat_template_kwargs.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        if body.tools and not self.tool_format:
            raise RequestError("tools are not supported by this model's chat template", "tools")
        options: Json = {"tools": body.tools or None}
        if (effort := body.reasoning_effort) == "none":
            options["enable_thinking"] = False
        elif effort in EFFORTS and self._efforts:
            # The template may know only some levels: take the next one up.
            known = (level for level in EFFORTS[EFFORTS.index(effort) :] if level in self._efforts)
            options["reasoning_effort"] = next(known, self._efforts[-1])
        elif effort:
            raise RequestError(f"reasoning_effort must be none, {', '.join(EFFORTS)}", "reasoning_effort")
        return options | body.chat_template_kwargs

    def _render(self, messages: list[Json], options: Json, prompt: bool = True) -> str:
        hf = self._tokenizer.hf
        if not (self._source or hf.chat_template):
            raise RequestError("this model has no chat template: start the server with --chat-template", "messages")
        try:
            settings = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": prompt}
            return str(hf.apply_chat_template(messages, **settings, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {first_line(error)}", "messages") from error

    def _probe(self, messages: list[Json], options: Json | None = None, prompt: bool = True) -> str:
        with contextlib.suppress(RequestError):
            return self._render(messages, options or {}, prompt)
        return ""


def _read(override: str) -> str:
    if "{{" in override or "{%" in override:
        return override
    try:
        return Path(override).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the chat template {override}: {getattr(error, 'strerror', error)}") from error


def _common_characters(a: str, b: str) -> int:
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: not a.startswith(b[:n]))
