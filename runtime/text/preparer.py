"""The one way from what a dialect has read to the engine's requests, for chats and plain prompts, HTTP and `LLM`.

It has two steps. `Preparer.prompts` renders and tokenises. The caller then compiles the prompt's grammar, which a
server does in another process, and `Prompt.readers` makes the requests.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from warmstate.cache.hashing import HashedTokens
from warmstate.cache.ops import SaveKind
from warmstate.runtime.protocol.adapters import Adapter
from warmstate.runtime.protocol.errors import RequestError
from warmstate.runtime.protocol.grammar import Grammar
from warmstate.runtime.protocol.image_config import ImageConfig
from warmstate.runtime.protocol.images import PromptImage
from warmstate.runtime.protocol.misses import ChatStructure, scope_of
from warmstate.runtime.protocol.reply_format import ReplyStart, ThinkBlock, TokenTag
from warmstate.runtime.protocol.request import SamplingParams
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.text.conversation import ChatRequest, GrammarSpec, Illustrated, TextRequest, Tool, ToolSchema
from warmstate.runtime.text.intake import Intake
from warmstate.runtime.text.prompts.hints import save_hints
from warmstate.runtime.text.prompts.history import before_reply, refuse_new_attachments
from warmstate.runtime.text.prompts.structure import structure_of
from warmstate.runtime.text.prompts.template import ChatTemplate
from warmstate.runtime.text.replies.parser import ReplySyntax
from warmstate.runtime.text.replies.reader import ReplyReader

if TYPE_CHECKING:
    from warmstate.runtime.text.images.reader import ImageReader
    from warmstate.runtime.text.prompts.encoder import ChatEncoder

ChoiceGroup = list[ReplyReader]  # the `n` requests of one prompt, each inside the reader of its reply

# How vocabularies write white space: as itself, in byte-level BPE's alphabet, or in SentencePiece's two ways.
_SPACE_NAME = re.compile(r"[\s\u0109-\u010d\u0120\u2581]+|<0x..>")


@dataclass(frozen=True)
class Prompt:
    intake: Intake
    tokens: HashedTokens
    hints: tuple[tuple[int, SaveKind], ...]
    grammar: GrammarSpec | None
    adapter: str | None  # its digest
    # Only a chat has these.
    syntax: ReplySyntax | None = None
    think_block: ThinkBlock | None = None  # for the worker, which follows it only for a budget or a grammar
    banned_token: int | None = None
    turn_end_ids: frozenset[int] = frozenset()  # these end the reply, as the model's own end tokens do
    images: tuple[PromptImage, ...] = ()
    image_bytes: int = 0  # of the files that its requests keep
    structure: ChatStructure | None = None

    def readers(self, params: SamplingParams, grammar: Grammar | None, priority: int = 0) -> ChoiceGroup:
        """Makes the requests, each with the reader of its reply."""
        if self.banned_token is not None:
            params = replace(params, logit_bias={**params.logit_bias, self.banned_token: -100})
        requests = self.intake.requests(
            self.tokens,
            params,
            grammar,
            self.hints,
            think_block=self.think_block,
            priority=priority,
            end_ids=self.turn_end_ids,
            images=self.images,
            adapter=self.adapter,
        )
        return [ReplyReader(self.intake.tokenizer, request, self.syntax) for request in requests]


class Preparer:
    def __init__(self, intake: Intake, template: ChatTemplate, image_config: ImageConfig | None = None) -> None:
        self._image_config = image_config or ImageConfig()
        self.can_see = intake.spec.vision is not None
        self._intake = intake
        self._template = template
        self._format = template.reply_format
        self._call_token = intake.tokenizer.added_token_ids(self._format.call.open).get(self._format.call.open)
        line_break = intake.tokenizer.encode("\n", 8, add_special_tokens=False).ids[-1]
        self._line_break = line_break if self._format.breaks_line_after_thought else None

    def prompts(
        self, request: ChatRequest | TextRequest, cache_salt: str | None, adapter: Adapter | None = None
    ) -> list[Prompt]:
        """A chat has one prompt. Those of one request all have the same grammar."""
        if isinstance(request, TextRequest):
            digest = adapter.digest if adapter else None
            return [self._plain_prompt(request, text, cache_salt, digest) for text in request.prompts]
        return [self.chat_prompt(request, cache_salt, adapter)]

    def token_ids(self, chat: ChatRequest, limit: int, cache_salt: str | None = None) -> list[int]:
        """Only tokenises, so the prompt may be longer than the context."""
        scope, options = scope_of(cache_salt), self._template.options(chat)
        chat, images, _ = self._read_images(chat, scope, limit, options)
        rendered = self._template.render(chat, options)
        return self._encoder.encode(rendered, scope, limit, chat.add_special_tokens, images).ids.tolist()

    def chat_prompt(self, chat: ChatRequest, cache_salt: str | None = None, adapter: Adapter | None = None) -> Prompt:
        intake, template, digest = self._intake, self._template, adapter.digest if adapter else None
        scope, tools, options = scope_of(cache_salt), chat.callable_tools(), template.options(chat)
        chat, images, image_bytes = self._read_images(chat, scope, intake.max_length, options)
        if images and adapter and adapter.tower_tensor:
            cause = f"it changes the vision tower, with {adapter.tower_tensor}, and that is not supported"
            raise RequestError(f"the adapter {adapter.name!r} takes no images: {cause}", "model")
        rendered = template.render(chat, options)
        encoded = self._encoder.encode(rendered, scope, intake.max_length, chat.add_special_tokens, images)
        tokens = intake.prompt(encoded.ids, cache_salt, images=encoded.images, adapter=digest)
        hints = tuple((image.end + 1, SaveKind.IMAGE) for image in encoded.images[-1:]) + tuple(
            (encoded.tokens_within(offset) - 1, kind)  # the last token may merge with what follows
            for offset, kind in save_hints(chat, rendered.text, template, options)
        )
        hints += _breakpoint_hints(chat.breakpoints, tokens)
        start = rendered.start
        grammar = self._grammar(chat, tools.values(), start)
        if grammar and not grammar.allows_text and start is ReplyStart.MAY_THINK:
            start = ReplyStart.ANSWER
        budget = chat.thinking.budget
        if options.get("enable_thinking") is False and start is not ReplyStart.MID_THOUGHT:
            budget = 0  # where the template has no such switch, the block is closed as soon as it opens
        think_block = self._think_block(start, budget)
        enforced_block = think_block if grammar or budget is not None else None
        syntax = ReplySyntax(
            start,
            tools,
            self._format,
            only_these_tools=chat.tool_choice.names is not None,
            parallel=chat.tool_choice.parallel,
            is_constrained=grammar is not None,
            think_block=think_block,
        )
        return Prompt(
            intake,
            tokens,
            hints,
            grammar,
            digest,
            syntax,
            think_block=enforced_block,
            # With tool_choice "none" the tools stay in the prompt, to keep its cached prefix, so ban the call instead.
            banned_token=self._call_token if chat.tools and not tools else None,
            turn_end_ids=template.turn_end_ids,
            images=tuple(encoded.images),
            image_bytes=image_bytes,
            structure=structure_of(chat, options, rendered.text, encoded, self._format.think.close, images),
        )

    def _read_images(self, chat: ChatRequest, scope: bytes, limit: int, options: Json) -> Illustrated:
        """Refuses what is new and cannot be read. It blocks while images are fetched and decoded."""
        asked = before_reply(chat) if self.can_see else chat.messages  # without a tower, a begun reply gets a note
        refuse_new_attachments(asked, self.can_see)
        if self.can_see and any(part.image or part.attachment for each in chat.messages for part in each.parts):
            return self._image_reader.read(chat, scope, limit, bool(options.get("add_vision_id")))
        return Illustrated(chat, {}, 0)

    def _plain_prompt(
        self, request: TextRequest, text: str | Sequence[int], cache_salt: str | None, adapter: str | None
    ) -> Prompt:
        tokens = self._intake.prompt(text, cache_salt, request.add_special_tokens, adapter=adapter)
        hints = _breakpoint_hints(request.breakpoints, tokens)
        grammar = GrammarSpec(request.output_format) if request.output_format else None
        return Prompt(self._intake, tokens, hints, grammar, adapter)

    def _grammar(self, chat: ChatRequest, tools: Collection[Tool], start: ReplyStart) -> GrammarSpec | None:
        is_forced = chat.tool_choice.mode == "required"
        is_free = not (is_forced or chat.output_format)
        if is_free and not any(tool.strict for tool in tools):
            return None
        if not is_free and chat.continue_final_message and not start.is_thinking:
            raise RequestError("a message that is continued cannot have a format or a forced call", "messages")
        return GrammarSpec(
            output=None if is_forced else chat.output_format,
            tools=tuple(
                # Where the model is free, so are the arguments of a tool that is not strict.
                ToolSchema(
                    tool.name, None if is_free and not tool.strict else tool.parameters or {}, tool.strict, tool.lark
                )
                for tool in tools
            ),
            reply_format=self._format,
            allows_text=is_free,
            parallel=chat.tool_choice.parallel,
            after_thinking=start.is_thinking,
        )

    def _think_block(self, start: ReplyStart, budget: int | None) -> ThinkBlock | None:
        """None if the reply cannot think."""
        if start is ReplyStart.ANSWER:
            return None
        opening, closing = self._think_tags
        if start.is_thinking:
            return ThinkBlock(None, closing, self._line_break, self._call_token, budget)
        return ThinkBlock(opening, closing, self._line_break, self._call_token, budget, self._space_tokens)

    @cached_property
    def _think_tags(self) -> list[TokenTag]:
        return [self._intake.tokenizer.token_tag(tag) for tag in self._format.think]

    @cached_property
    def _encoder(self) -> "ChatEncoder":
        from warmstate.runtime.text.prompts.encoder import ChatEncoder  # it needs cachetools, which a GPU box may lack

        return ChatEncoder(self._intake.tokenizer, self._template.separator, vision=self._intake.spec.vision)

    @cached_property
    def _image_reader(self) -> "ImageReader":
        from warmstate.runtime.text.images.reader import ImageReader  # it needs Pillow, which a GPU box may lack

        assert self._intake.spec.vision
        return ImageReader(self._intake.spec.vision, self._image_config)

    @cached_property
    def _space_tokens(self) -> frozenset[int]:
        """The tokens that are only white space. Their names are sifted first, since decoding all would take seconds."""
        tokenizer = self._intake.tokenizer
        likely = (token for name, token in tokenizer.hf.get_vocab().items() if _SPACE_NAME.fullmatch(name))
        return frozenset(token for token in likely if tokenizer.token_bytes(token).isspace())


def _breakpoint_hints(lengths: Sequence[int], tokens: HashedTokens) -> tuple[tuple[int, SaveKind], ...]:
    if max(lengths, default=0) > len(tokens):
        raise RequestError(f"a breakpoint lies past the prompt's {len(tokens)} tokens", "cache_breakpoints")
    return tuple((length, SaveKind.BREAKPOINT) for length in lengths)
