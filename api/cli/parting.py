"""Reads two saved requests, and says where their prompts part. It needs a tokenizer, but no server and no weights."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from warmstate.api.dialects.anthropic import MessagesBody
from warmstate.api.dialects.openai_chat import ChatBody
from warmstate.api.dialects.openai_completions import CompletionBody
from warmstate.api.dialects.openai_responses import ResponsesBody
from warmstate.api.dialects.recognising import api_of
from warmstate.api.monitoring.misses import ADVICE
from warmstate.api.settings import ServerConfig
from warmstate.cache.hashing import HashedTokens, root_hash
from warmstate.runtime.protocol.errors import RequestError, StartupError
from warmstate.runtime.protocol.misses import Cause, Change, ChatStructure, PromptLabel, scope_of
from warmstate.runtime.protocol.values import Json, format_size
from warmstate.runtime.routing.fingerprints import Fingerprint, compare
from warmstate.runtime.text.conversation import ChatRequest, Part, TextRequest
from warmstate.runtime.text.fields import GenerationBody
from warmstate.runtime.text.prompts.encoder import ChatEncoder
from warmstate.runtime.text.prompts.history import fold_carriers
from warmstate.runtime.text.prompts.structure import structure_of
from warmstate.runtime.text.prompts.template import ChatTemplate
from warmstate.runtime.text.tokenizer import Tokenizer
from warmstate.runtime.text.validation import parse_json, request_error
from warmstate.runtime.weights.hub import locate
from warmstate.runtime.weights.identity import readable
from warmstate.runtime.weights.tiktoken import with_tokenizer_json

MAX_FILE_BYTES = ServerConfig.max_body_size
MAX_TOKENS = 1 << 23
SHOWN_TOKENS, SHOWN_CHARACTERS = 80, 100  # at most, on each side of the parting
BODIES: dict[str, type[GenerationBody]] = {
    "chat": ChatBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
    "completions": CompletionBody,
}
PLACES = {
    Cause.TOOLS_CHANGED: "in the tools",
    Cause.SYSTEM_CHANGED: "in the system prompt",
    Cause.MESSAGE_CHANGED: "in message {}",
    Cause.PROMPT_CHANGED: "of the prompt",
    Cause.SETTINGS_CHANGED: "where the template's settings differ",
    Cause.TEMPLATE_REWROTE: "where the chat template writes the same input otherwise",
}

_HTTP_HEAD = re.compile(r"\APOST \S+ HTTP/.*?\r?\n\r?\n", re.DOTALL)
_DATA_URL_HEAD = re.compile(r"\Adata:[^,]*,")
_PROMPT_KEYS = {"messages", "input", "instructions", "prompt"}
_WRAPPERS = ("body", "request", "params", "json", "json_data", "data")  # of batch files, logs and proxies


class Saved(NamedTuple):
    path: Path
    body: GenerationBody


class _Prompt(NamedTuple):
    ids: Sequence[int]
    structure: ChatStructure | None

    def fingerprint(self) -> Fingerprint:
        tokens = HashedTokens(root_hash(""), MAX_TOKENS, self.ids)
        return Fingerprint.of(tokens, PromptLabel(scope_of(None), self.structure))


def read_bodies(paths: Sequence[Path], api: str | None) -> list[Saved]:
    """A body that could be of either API with `messages` is taken to be of the same as the other."""
    bodies = list(map(_read_json, paths))
    apis = [api or api_of(body) for body in bodies]
    unclear = "messages" if "messages" in apis else "chat"
    saved = []
    for path, body, name in zip(paths, bodies, apis, strict=True):
        if body.get("previous_response_id"):
            raise StartupError(f"{path} goes on from a response that only its server has: put that history in input")
        try:
            saved.append(Saved(path, BODIES[name or unclear].model_validate(body)))
        except ValidationError as error:
            raise StartupError(f"{path}, read as --api {name or unclear}: {request_error(error.errors())}") from None
    return saved


def report(earlier: Saved, later: Saved, server: ServerConfig) -> list[str]:
    """The lines to print. They hold the requests' text, so they must be made `printable`."""
    renderer = _Renderer(server)
    a, b = renderer.prompt(earlier), renderer.prompt(later)
    shared, change, _ = compare(a.fingerprint(), b.fingerprint())
    lines = [f"A: {earlier.path}, {len(a.ids):,} tokens", f"B: {later.path}, {len(b.ids):,} tokens", ""]
    if change:
        lines += _describe(change, a.ids, b.ids, renderer.tokenizer)
    elif shared == len(a.ids) == len(b.ids):
        lines += ["The prompts are the same. No tokens are lost."]
    else:
        how = "goes on from A" if len(b.ids) >= len(a.ids) else "is a start of A"
        lines += [f"B {how}: they share {shared:,} tokens, and no text that the client sent is lost."]
    if renderer.has_met_images:
        lines += ["Images are compared by their URLs or files, and their own tokens are not counted."]
    if earlier.body.cache_salt != later.body.cache_salt:
        lines += ["But their cache_salt differs, so B can reuse nothing of A."]
    if earlier.body.model != later.body.model:
        lines += ["They name different models. Unless those are names of one, B can reuse nothing of A."]
    return lines


def printable(text: str) -> str:
    """Spells out what a terminal would act on, hide, or fail to encode."""
    shown = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    encoding = sys.stdout.encoding or "ascii"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _describe(change: Change, a: Sequence[int], b: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    at = change.token
    texts = [tokenizer.decode(list(ids[max(0, at - SHOWN_TOKENS) : at + SHOWN_TOKENS])) for ids in (a, b)]
    common = os.path.commonprefix(texts)  # noqa: RUF071 (they are no paths)
    ours, theirs = (text[len(common) :][:SHOWN_CHARACTERS] for text in texts)
    return [
        f"The prompts part at token {at:,}, {PLACES[change.cause].format(change.message)} ({change.cause}).",
        "",
        f"  both  {common[-SHOWN_CHARACTERS:]}",
        f"  A     {ours}",
        f"  B     {theirs}",
        "",
        f"Tokens lost: {len(a) - at:,} of A's {len(a):,}.",
        f"B computes at least {len(b) - at:,}, of which A had about {change.recurring:,}.",
        ADVICE[change.cause],
    ]


class _Renderer:
    def __init__(self, server: ServerConfig) -> None:
        self.tokenizer = Tokenizer(with_tokenizer_json(_tokenizer_folder(server)))
        options = server.chat_template, server.default_chat_template_kwargs, server.allow_special_tokens
        self._template = ChatTemplate(self.tokenizer, *options, server.keep_tool_order)
        self._encoder = ChatEncoder(self.tokenizer, self._template.separator)
        self.has_met_images = False

    def prompt(self, saved: Saved) -> _Prompt:
        try:
            request = saved.body.neutral()
            return self._chat(request) if isinstance(request, ChatRequest) else self._text(request)
        except RequestError as error:
            raise StartupError(f"{saved.path}: {error}") from None

    def _chat(self, chat: ChatRequest) -> _Prompt:
        template, chat = self._template, _with_named_images(chat)
        self.has_met_images |= bool(chat.images)
        options = template.options(chat)
        rendered = template.render(chat, options)
        encoded = self._encoder.encode(rendered, b"", MAX_TOKENS, chat.add_special_tokens)
        think_close = template.reply_format.think.close
        return _Prompt(encoded.ids, structure_of(chat, options, rendered.text, encoded, think_close, images={}))

    def _text(self, request: TextRequest) -> _Prompt:
        text, *others = request.prompts
        if others:
            raise RequestError("it has several prompts, and diff takes one")
        ids = self.tokenizer.encode(text, MAX_TOKENS, request.add_special_tokens).ids if isinstance(text, str) else text
        if not ids:
            raise RequestError("the prompt is empty")
        if not 0 <= min(ids) <= max(ids) < len(self.tokenizer.hf):
            raise RequestError("the prompt has a token id outside the vocabulary")
        return _Prompt(ids, None)


def _with_named_images(chat: ChatRequest) -> ChatRequest:
    """Writes a name in place of each image, so that none has to be fetched or decoded."""

    def named(part: Part) -> Part:
        if part.image is None:
            return part
        source = part.image.location if part.image.is_base64 else _DATA_URL_HEAD.sub("", part.image.location)
        name = hashlib.sha256(f"{part.image.detail} {source}".encode()).hexdigest()[:8]
        return replace(part, text=f"[image {name}]", attachment=None)

    messages = [replace(message, parts=list(map(named, message.parts))) for message in fold_carriers(chat.messages)]
    return replace(chat, messages=messages)


def _tokenizer_folder(server: ServerConfig) -> Path:
    try:
        path = locate(server.model, server.revision).path
    except StartupError as error:
        raise StartupError(f"{error}; give --model the folder or hub name of the model that is served") from None
    if path.is_dir():
        return path
    if path.suffix == ".json":  # tokenizer.json itself
        return path.parent
    from warmstate.runtime.models.opening import read_config

    return read_config(str(path)).folder


def _read_json(path: Path) -> Json:
    """Reads UTF-8, -16 or -32, with or without a mark or the head of an HTTP request."""
    try:
        with readable(path), path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {format_size(MAX_FILE_BYTES)}")
        text = _HTTP_HEAD.sub("", content.decode(json.detect_encoding(content)))
        body = _unwrapped(parse_json(text.encode()))
    except ValueError as error:
        raise StartupError(f"cannot read {path} as one request in JSON: {error}") from None
    if body is None:
        raise StartupError(f"{path} holds no request: it has no messages, input or prompt")
    return body


def _unwrapped(value: Any) -> Json | None:
    """Finds the body in a record that holds it, perhaps as a string. A bare list is a chat's messages."""
    match value:
        case dict() if not _PROMPT_KEYS.isdisjoint(value):
            return value
        case dict():
            return next(filter(None, (_unwrapped(value.get(key)) for key in _WRAPPERS)), None)
        case [{"role": _}, *_]:
            return {"messages": value}
        case str() if value.lstrip().startswith("{"):
            return _unwrapped(parse_json(value.encode()))
    return None
