"""How a model marks thinking and tool calls in a reply, and when a reply is thinking.

The parser, the grammar writer and the worker all ask here, so that they cannot disagree.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple


class TagPair(NamedTuple):
    """Each tag starts with "<", and has no other."""

    open: str
    close: str


NO_TAGS = TagPair("", "")
ANY_TAG = r"(<[^<>\s]+>)"  # a pattern


class ReplyStart(Enum):
    """Where in its turn the prompt leaves the model."""

    ANSWER = auto()
    MAY_THINK = auto()  # the reply may open a think block itself
    THINKING = auto()
    MID_THOUGHT = auto()  # it continues reasoning that the client began

    @property
    def is_thinking(self) -> bool:
        return self in (ReplyStart.THINKING, ReplyStart.MID_THOUGHT)


class ReplyFormat(NamedTuple):
    """One model's tags. `ChatTemplate` finds them by rendering the model's template."""

    think: TagPair
    call: TagPair
    function: TagPair  # a name and ">" complete its opening tag; NO_TAGS in a style that has none
    parameter: TagPair  # likewise
    call_style: str  # what stands between a call's tags: a key of CALL_STYLES
    inner: tuple[str, ...] = ()  # the further tags of a style, in the order in which they come in a call
    call_id: str = ""  # a pattern with {name} and {number}, if the model writes its calls' ids itself
    sorts_tool_keys: bool = False  # the model is used to tools whose keys are sorted, at every depth
    # The white space that the template prints, and so the model is used to.
    between_calls: str = "\n"
    after_calls: str = ""
    breaks_line_after_thought: bool = True
    can_think: bool = False
    can_call: bool = False
    # Whether the template prints earlier thinking and calls. If the model has them and it does not, we write them.
    prints_thinking: bool = False
    prints_calls: bool = False

    @property
    def whole_tags(self) -> tuple[str, ...]:
        """Those that may be tokens of their own."""
        return *self.think, *self.call, *self.inner

    def start_after(self, prompt: str, opens_turn: bool) -> ReplyStart:
        """Where a prompt leaves the model. `opens_turn` says that it ends with the generation prompt."""
        ending = prompt[-128:].rstrip()
        if opens_turn and ending.endswith(self.think.open):
            return ReplyStart.THINKING
        if self.can_think and not ending.endswith(self.think.close):
            return ReplyStart.MAY_THINK
        return ReplyStart.ANSWER

    def split_thinking(self, content: str) -> tuple[str, str]:
        """The reasoning and the answer of an earlier reply that a client sends back as one text."""
        if not content.lstrip().startswith(self.think.open):
            return "", content
        reasoning, _, answer = content.lstrip().removeprefix(self.think.open).partition(self.think.close)
        return reasoning, answer.lstrip("\n")


# The starting point for every model. What its template spells otherwise is replaced.
QWEN_FORMAT = ReplyFormat(
    think=TagPair("<think>", "</think>"),
    call=TagPair("<tool_call>", "</tool_call>"),
    function=TagPair("<function=", "</function>"),
    parameter=TagPair("<parameter=", "</parameter>"),
    call_style="tags",
)


class TokenTag(NamedTuple):
    """A tag as a model writes it: in a token of its own, or in ordinary ones, such as ".</", "think" and ">\\n"."""

    text: str
    pieces: Mapping[int, str]  # the text of each token that can hold a part of it

    def follow(self, begun: str, token: int) -> str:
        """Takes as much of the tag as a reply ends with, and gives the same for one token later.

        A token that completes the tag gives all of it, with any text that the token has beyond it.
        """
        if token not in self.pieces:
            return ""
        text = begun + self.pieces[token]
        if self.text in text:
            return text[text.index(self.text) :]
        ending = text[text.rfind("<") :]
        return ending if self.text.startswith(ending) else ""

    def next_token(self, begun: str) -> int | None:
        """The token that takes the tag furthest."""
        rest = self.text.removeprefix(begun)
        fitting = (token for token, piece in self.pieces.items() if rest.startswith(piece))
        return max(fitting, key=lambda token: len(self.pieces[token]), default=None)

    def overruns(self, begun: str) -> list[int]:
        """The tokens that would complete the tag and go on with more than white space."""
        return [token for token in self.pieces if self.follow(begun, token)[len(self.text) :].strip()]


class ThinkBlock(NamedTuple):
    """One request's think block in token ids."""

    opening: TokenTag | None  # None if the prompt has opened the block
    closing: TokenTag
    line_break: int | None  # most templates print one before the closing tag
    call_token: int | None
    budget: int | None
    space_tokens: frozenset[int] = frozenset()  # white space, which may come before the opening tag


class ThinkingState:
    """Follows a reply into and out of its think block. The worker and the reply's reader each run one.

    A block opens only at the start of a reply, after any white space, and ends at its first closing
    tag. Any other think tag is ordinary text.
    """

    def __init__(self, block: ThinkBlock) -> None:
        self.block = block
        self.is_open = block.opening is None
        self.may_open = not self.is_open
        self.begun = ""  # as much of the next tag as the reply ends with
        self._num_tokens = 0  # since the block opened
        self._tag_tokens = 0  # the last of those, if they spell the closing tag or its start
        self._overruns: dict[str, list[int]] = {}

    @property
    def reasoning_tokens(self) -> int:
        return self._num_tokens - self._tag_tokens

    def advance(self, token: int) -> bool:
        """Returns whether the token belongs to the block, as those that complete its tags do."""
        if self.may_open and self.block.opening:
            self._advance_to_opening(self.block.opening, token)
            return self.is_open
        if not self.is_open:
            return False
        tag = self.block.closing
        begun = tag.follow(self.begun, token)
        self._num_tokens += 1
        self._tag_tokens = self._tag_tokens + 1 if len(begun) > len(self.begun) else int(bool(begun))
        self.is_open = not begun.startswith(tag.text)
        self.begun = begun if self.is_open else ""
        return True

    def forced_token(self, ahead: int = 0) -> int | None:
        """The token that the budget forces next, or after `ahead` drafts that `count_before_tag` has counted.

        The budget's last token is any line break, and the closing tag follows. A tag that has begun is finished.
        """
        if not self.is_open or not self.may_force_within(ahead):
            return None
        begun = "" if ahead else self.begun
        if not begun and self._num_tokens + ahead + 1 == self.block.budget:
            return self.block.line_break
        return self.block.closing.next_token(begun)

    def may_force_within(self, ahead: int) -> bool:
        """Whether the budget may force the next token, or one of the `ahead` that follow it."""
        if not (self.is_open or self.may_open) or self.block.budget is None:
            return False
        return self._num_tokens + ahead + 1 >= self.block.budget

    def overruns(self, ahead: int) -> list[int]:
        """The tokens that would both close the block and start the answer, in the same place as `forced_token`."""
        begun = "" if ahead else self.begun
        if begun not in self._overruns:
            self._overruns[begun] = self.block.closing.overruns(begun)
        return self._overruns[begun]

    def count_before_tag(self, tokens: Sequence[int]) -> int:
        """Counts the tokens before the first that would be part of the closing tag, or open a call in the block."""
        for count, token in enumerate(tokens):
            if token == self.block.call_token or self.block.closing.follow("" if count else self.begun, token):
                return count
        return len(tokens)

    def _advance_to_opening(self, tag: TokenTag, token: int) -> None:
        if not self.begun and token in self.block.space_tokens:
            return
        text = (self.begun + tag.pieces[token]).lstrip() if token in tag.pieces else ""
        self.is_open = text.startswith(tag.text)
        self.may_open = bool(text) and not self.is_open and tag.text.startswith(text)
        self.begun = text if self.may_open else ""
        if self.is_open and text != tag.text:  # a token such as "></" also starts the closing tag
            self.begun = self.block.closing.follow("", token)
