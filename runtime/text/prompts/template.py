"""Renders a chat template. What it supports, and its model's tags, are found by rendering probe conversations."""

import contextlib
import inspect
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from warmstate.runtime.protocol.errors import RequestError, StartupError, first_line
from warmstate.runtime.protocol.reply_format import QWEN_FORMAT, ReplyFormat, ReplyStart, TagPair
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.text.call_styles import CALL_STYLES, LFM_CALL, TAG_NAME, find_described, with_python_calls
from warmstate.runtime.text.conversation import ChatRequest, Message, Thinking
from warmstate.runtime.text.prompts.history import template_messages, written_out
from warmstate.runtime.text.styles.sections import CALL_ID
from warmstate.runtime.text.tokenizer import Tokenizer

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MARK = "\ue000"  # a private-use character: no real text goes on this way
WEB_PAGE = re.compile(r"\s*(<!--.*?-->\s*)?<(!doctype|html|\?xml)\b", re.IGNORECASE | re.DOTALL)

# What templates call the switch that keeps earlier thinking, each with the value that keeps it.
KEEP_SWITCHES = {"preserve_thinking": True, "keep_past_thinking": True, "truncate_history_thinking": False}
# Nemotron's templates have a switch for one level of effort. Each serves the levels below it too.
EFFORT_SWITCHES = {"low_effort": EFFORTS[:2], "medium_effort": EFFORTS[:3]}

_THOUGHT = "a thought"
_USER: Json = {"role": "user", "content": MARK}
_ASSISTANT: Json = {"role": "assistant", "content": MARK}
_CALL_ID = CALL_ID.format(name="probe", number=0)  # some of Kimi's templates print the id, and not the name
_CALL: Json = {"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_TOOL: Json = {"type": "function", "function": {"name": "a_tool", "description": "", "parameters": {"properties": {}}}}
_RESULT: Json = {"role": "tool", "content": MARK, "tool_call_id": _CALL_ID}


class Quoter:
    """Keeps a client's text from turning into control tokens.

    Before a template runs, a mark is put inside each control token that the client spelt. The marks are
    taken out of the rendered prompt again, and the tokenizer is told where they stood.
    """

    def __init__(self, control_tokens: Iterable[str]) -> None:
        self._tokens = [token for token in control_tokens if len(token) > 1]
        self._initials = {token[0] for token in self._tokens}
        self._stems = tuple(token[:-1] for token in self._tokens)
        self._mark = str(10**17 + secrets.randbelow(10**17))  # no template filter changes digits

    def quote(self, value: Any) -> Any:
        """Marks every string in a JSON value."""
        if isinstance(value, str):
            return self._quote_text(value)
        if isinstance(value, list):
            return [self.quote(item) for item in value]
        if isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        return value

    def unquote(self, rendered: str) -> tuple[str, list[int]]:
        """The text without its marks, and the offset of the character before each."""
        pieces = rendered.split(self._mark)
        return "".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))]

    def _quote_text(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        for token in self._tokens:
            text = text.replace(token, token[0] + self._mark + token[1:])
        # A template may supply the last character, as in "<parameter=" + key + ">".
        return text + self._mark if text.endswith(self._stems) else text


class PromptText(NamedTuple):
    text: str
    quoted_at: list[int]  # offsets at which a control token's spelling is a client's text
    start: ReplyStart


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        default_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
        keep_tool_order: bool = False,
    ) -> None:
        """`override` is a template's text or the path of a file with it."""
        self._hf = tokenizer.hf
        self._source = _read(override) if override else None
        self._special_tokens = tokenizer.control_tokens("")
        self._reserved = {*inspect.signature(self._hf.apply_chat_template).parameters, "messages", "conversations"}
        self.allows_special_tokens = allow_special_tokens
        self._keeps_tool_order = keep_tool_order
        # These two stand until the tags are known. The probes below hold no text from a client.
        self._quoter, self.reply_format = Quoter(()), QWEN_FORMAT
        try:
            self._defaults = self._checked_kwargs(default_kwargs or {})
        except RequestError as error:
            raise StartupError(str(error)) from error
        if (override or default_kwargs or self._hf.chat_template) and (fault := self._find_fault()):
            raise StartupError(f"cannot use {_origin(override, Path(self._hf.name_or_path))}: {fault}")

        turns = self._probe([_USER, _ASSISTANT, _USER])
        late = self._probe([_USER, _ASSISTANT, {"role": "system", "content": "late rule"}, _USER])
        # Olmo's template takes a late system message for the first, and rewrites the start of the prompt.
        self._takes_late_system = late.find("late rule") > late.find(MARK) and late.startswith(turns.partition(MARK)[0])
        self.separator = tokenizer.separator_in(turns)
        self.turn_end_ids = _turn_end_ids(turns, tokenizer)
        self._needs_user = not self._probe([{"role": "system", "content": MARK}])
        self._efforts = [effort for effort in EFFORTS if self._probe([_USER], {"reasoning_effort": effort})]
        thought = self._probe([_USER, _ASSISTANT | {"reasoning_content": _THOUGHT}], prompt=False)
        self.reply_format = self._with_calls(self._with_thinking(QWEN_FORMAT, thought), tokenizer)
        self._thinks_in_other_tags = _THOUGHT in thought and not self.reply_format.prints_thinking
        if not allow_special_tokens:
            tags = "".join(self.reply_format.whole_tags)
            self._quoter = Quoter(tokenizer.control_tokens(f"{self._source or self._hf.chat_template}{tags}"))

    def options(self, chat: ChatRequest) -> Json:
        """The template's variables. A request's own kwargs beat its other fields, which beat the server's defaults."""
        if chat.tools and not self.reply_format.can_call:
            raise RequestError("tools are not supported: this model's template has no format that we parse", "tools")
        options = _with_synonyms(self._thinking_options(chat.thinking)) | self._checked_kwargs(chat.template_kwargs)
        if self._thinks_in_other_tags and options.get("enable_thinking") is True:
            raise RequestError("thinking is not supported: this model's template has no think tags that we parse")
        # Some clients list their tools in a new order each time, which would change the start of the prompt.
        tools = chat.tools if self._keeps_tool_order else sorted(chat.tools, key=lambda tool: tool.name)
        options["tools"] = [tool.envelope() for tool in tools if not tool.deferred] or None
        if self.reply_format.sorts_tool_keys:
            options["tools"] = json.loads(json.dumps(options["tools"], sort_keys=True))
        options["documents"] = list(chat.documents) or None
        if chat.thinking.is_opt_in and not {"enable_thinking", "reasoning_effort"} & {*self._defaults, *options}:
            options["enable_thinking"] = False
        # To drop earlier thinking is to compute the whole last tool loop again, at each new question.
        for_the_cache = KEEP_SWITCHES if chat.tools else {}
        return for_the_cache | self._defaults | dict(self._quoter.quote(options))

    def render(self, chat: ChatRequest, options: Json) -> PromptText:
        messages = self._messages(chat.messages)
        if chat.continue_final_message:
            return self._render_unfinished(messages, options)
        text, quoted_at = self._quoter.unquote(self._apply(messages, options, chat.add_generation_prompt))
        return PromptText(text, quoted_at, self.reply_format.start_after(text, chat.add_generation_prompt))

    def render_variant(self, messages: Sequence[Message], options: Json) -> str:
        """The prompt of a conversation that a client might send later. It is empty if the template refuses it."""
        return self._quoter.unquote(self._probe(self._messages(messages), options))[0]

    def _with_thinking(self, base: ReplyFormat, thought: str) -> ReplyFormat:
        """Adds the think tags. `thought` is the rendering of a turn with reasoning."""
        if found := re.search(rf"<({TAG_NAME})>\s*{_THOUGHT}\s*</\1>", thought):
            base = base._replace(think=TagPair(f"<{found[1]}>", f"</{found[1]}>"))
        if base.think.close in thought:
            breaks_line = _THOUGHT + base.think.close not in thought
            return base._replace(can_think=True, prints_thinking=True, breaks_line_after_thought=breaks_line)
        # A template that expects thinking inside the content shows it by cutting that out of an earlier turn.
        reply = _ASSISTANT | {"content": f"{base.think.open}{_THOUGHT}{base.think.close}an answer"}
        later = self._probe([_USER, reply, _USER, _ASSISTANT, _USER])
        return base._replace(can_think="an answer" in later and _THOUGHT not in later)

    def _with_calls(self, base: ReplyFormat, tokenizer: Tokenizer) -> ReplyFormat:
        """Adds the style and the tags of calls."""
        call = self._probe_calls(1)
        for name, style in CALL_STYLES.items():
            if found := style.find(call, base):
                spaced = _with_spacing(found, self._probe_calls(2))
                return spaced._replace(call_style=name, can_call=True, prints_calls=True)
        listing = self._probe([_USER], {"tools": [_TOOL]})
        if "a_tool" not in listing or "probe" in call:
            return base
        # Some of LFM's templates list the tools and print no calls. Only the vocabulary tells of their style.
        if tokenizer.added_token_ids(LFM_CALL.open):
            return with_python_calls(base, LFM_CALL)._replace(call_style="python_list", can_call=True)
        described = find_described(listing, base)
        return described._replace(can_call=True) if described else base

    def _probe_calls(self, count: int) -> str:
        """Renders a turn with calls. Falcon-H1R's template prints them only if there are tools."""
        messages = [_USER, _ASSISTANT | {"tool_calls": [_CALL] * count}, *[_RESULT] * count]
        rendered = self._probe(messages)
        return rendered if "probe" in rendered else self._probe(messages, {"tools": [_TOOL]})

    def _find_fault(self) -> str | None:
        """Says why no chat could be answered through this template, if that is so."""
        own = self._hf.chat_template
        texts = [self._source] if self._source is not None else own.values() if isinstance(own, dict) else [own]
        if any(WEB_PAGE.match(text) for text in texts if isinstance(text, str)):
            return "it is a web page, not a template; download the raw file"
        try:
            try:
                return self._fault_in_chat([])
            except RequestError:  # a template may insist on a system message
                return self._fault_in_chat([{"role": "system", "content": "Be brief."}])
        except RequestError as error:
            line = getattr(error.__cause__, "lineno", None)
            return f"{error} (line {line})" if line else str(error)

    def _fault_in_chat(self, start: list[Json]) -> str | None:
        _, question, ending = self._apply([*start, _USER], self._defaults).rpartition(MARK)
        if not question:
            return "it does not print the user's message"
        if isinstance(self._hf.chat_template, dict):  # requests with tools may get another template
            self._apply([*start, _USER], self._defaults | {"tools": [_TOOL]})
        # A template that was cut between two statements still runs, but has lost its generation prompt. One that
        # writes a plain transcript, with no special tokens, may never have had one.
        turns = self._probe([*start, _USER, _ASSISTANT], self._defaults, prompt=False).split(MARK)
        header = turns[1] if len(turns) == 3 else ""
        marks_turns = "assistant" in header.lower() and any(token in header for token in self._special_tokens)
        if marks_turns and "assistant" not in ending.lower():
            return "it does not open the assistant's turn for add_generation_prompt; is it truncated?"
        return None

    def _messages(self, messages: Sequence[Message]) -> list[Json]:
        plain = template_messages(
            messages, self.reply_format, takes_late_system=self._takes_late_system, needs_user=self._needs_user
        )
        return list(self._quoter.quote(plain))

    def _render_unfinished(self, messages: list[Json], options: Json) -> PromptText:
        """Renders up to the last character of the final message: of its reasoning, if that is all it has."""
        last = messages[-1]
        if "tool_calls" in last:
            raise RequestError("a final message with tool calls cannot be continued", "messages")
        in_thought = "reasoning_content" in last and not last["content"]
        key = "reasoning_content" if in_thought else "content"
        rendered = self._apply([*messages[:-1], last | {key: last[key] + MARK}], options, prompt=False)
        if MARK not in rendered:
            raise RequestError("the chat template does not print the message that is to be continued", "messages")
        text, quoted_at = self._quoter.unquote(rendered.rpartition(MARK)[0])
        return PromptText(text, quoted_at, ReplyStart.MID_THOUGHT if in_thought else ReplyStart.ANSWER)

    def _thinking_options(self, thinking: Thinking) -> Json:
        options: Json = {}
        if thinking.effort:
            options["enable_thinking"] = thinking.effort != "none"
        if thinking.effort in EFFORTS and self._efforts:
            # The template may know only some levels: take the next one up.
            known = (level for level in EFFORTS[EFFORTS.index(thinking.effort) :] if level in self._efforts)
            options["reasoning_effort"] = next(known, self._efforts[-1])
        elif thinking.effort and thinking.effort not in ("none", *EFFORTS):
            raise RequestError(f"reasoning_effort must be none, {', '.join(EFFORTS)}", "reasoning_effort")
        if thinking.enabled is not None:
            options["enable_thinking"] = thinking.enabled
        if thinking.preserve is not None:
            options["preserve_thinking"] = thinking.preserve
        return options

    def _checked_kwargs(self, kwargs: Mapping[str, Any]) -> Json:
        if taken := sorted(self._reserved & kwargs.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        return _with_synonyms(kwargs)

    def _apply(self, messages: list[Json], options: Json, prompt: bool = True) -> str:
        if self._source is None and not self._hf.chat_template:
            raise RequestError("this model has no chat template: start the server with --chat-template", "messages")
        messages = [written_out(message, self.reply_format) for message in messages]
        try:
            settings = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": prompt}
            return str(self._hf.apply_chat_template(messages, **settings, **options))
        except Exception as error:  # a template is a program, and may raise anything
            cause = self._quoter.unquote(first_line(error))[0]
            raise RequestError(f"the chat template failed: {cause}", "messages") from error

    def _probe(self, messages: list[Json], options: Json | None = None, prompt: bool = True) -> str:
        with contextlib.suppress(RequestError):
            return self._apply(messages, options or {}, prompt)
        return ""


def _with_synonyms(options: Mapping[str, Any]) -> Json:
    """Adds the names that other families' templates have for the same switches."""
    synonyms: Json = {}
    if isinstance(options.get("thinking"), bool):
        synonyms["enable_thinking"] = options["thinking"]
    if "reasoning_effort" in options:
        synonyms |= {name: options["reasoning_effort"] in levels for name, levels in EFFORT_SWITCHES.items()}
    if given := next((name for name in KEEP_SWITCHES if name in options), None):
        keeps = bool(options[given]) == KEEP_SWITCHES[given]
        synonyms |= {name: value == keeps for name, value in KEEP_SWITCHES.items()}
    return synonyms | dict(options)


def _with_spacing(base: ReplyFormat, two_calls: str) -> ReplyFormat:
    """Adds the white space between and after calls, where each has its own tags."""
    opening, closing = map(re.escape, base.call)
    found = re.search(rf"probe.*?{closing}(\s*){opening}.*?{closing}(\s*)", two_calls, re.DOTALL)
    return base._replace(between_calls=found[1], after_calls=found[2]) if found else base


def _turn_end_ids(turns: str, tokenizer: Tokenizer) -> frozenset[int]:
    """The special token that follows the reply in a rendering of three turns. Olmo's is not its `eos_token`."""
    texts = turns.split(MARK)
    following = texts[2].lstrip() if len(texts) == 4 else ""
    endings = [token for token in tokenizer.control_tokens("") if following.startswith(token)]
    return frozenset(tokenizer.added_token_ids(*endings).values())


def _origin(override: str | None, folder: Path) -> str:
    if override:
        return "the text given as --chat-template" if _is_text(override) else f"the chat template {override}"
    files = (folder / name for name in ("chat_template.jinja", "tokenizer_config.json"))
    return next((f"the chat template in {file}" for file in files if file.exists()), "the model's chat template")


def _is_text(override: str) -> bool:
    return "{{" in override or "{%" in override


def _read(override: str) -> str:
    if _is_text(override):
        return override
    try:
        return Path(override).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the chat template {override}: {getattr(error, 'strerror', error)}") from error
