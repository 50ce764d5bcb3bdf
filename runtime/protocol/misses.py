"""What is known of why a prompt missed the cache, on its way from the API to the router, the rank and back.

All of it is hashes and positions. Positions count tokens from 0.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from warmstate.cache.hashing import root_hash
from warmstate.cache.stats import MissCause


class Cause(StrEnum):
    """Why tokens of a prompt were computed."""

    TOOLS_CHANGED = "tools_changed"
    SYSTEM_CHANGED = "system_changed"
    MESSAGE_CHANGED = "message_changed"
    PROMPT_CHANGED = "prompt_changed"  # one that is no chat
    SETTINGS_CHANGED = "settings_changed"  # the template's variables
    TEMPLATE_REWROTE = "template_rewrote"
    MODEL_CHANGED = "model_changed"  # other weights, or another adapter
    EVICTED = "evicted"
    NEVER_SAVED = "never_saved"
    OTHER_RANK = "other_rank"
    NOT_FETCHED = "not_fetched"
    NOT_SCORED = "not_scored"
    FETCH_FAILED = "fetch_failed"
    RESET = "reset"
    NEW = "new"


class ChatStructure(NamedTuple):
    """A hash of each part of a chat, and where the parts lie. Its messages are those after the system prompt."""

    tools: int
    system: int
    settings: int
    system_span: tuple[int, int]
    messages: Sequence[int]
    starts: Sequence[int]  # of each message's text
    origins: Sequence[int]  # each message's index in the client's own list
    first_reply: int  # the index of the assistant's first message, or the number of messages


class PromptLabel(NamedTuple):
    """What the router needs, besides the tokens, to compare a prompt with earlier ones."""

    scope: bytes  # names the salt, whatever the weights
    structure: ChatStructure | None
    response_id: str | None = None  # by which a later request may ask to be compared with this one
    compared_id: str | None = None
    ticket: str | None = None  # the same in each try of one request


def scope_of(cache_salt: str | None) -> bytes:
    """Names a tenant, under any weights or adapter. Images, tokenised messages and precedents are kept by it."""
    return root_hash("", cache_salt)


class Change(NamedTuple):
    """Where a prompt departs from an earlier one."""

    cause: Cause
    token: int
    message: int | None = None  # an index in the client's own list
    recurring: int = 0  # about how many tokens from there on the earlier prompt had too


class Comparison(NamedTuple):
    """A prompt beside the earlier one that its client named."""

    reusable: int  # the length of the shorter of the two
    change: Change | None


class Precedent(NamedTuple):
    """What the router remembers of prompts like this one."""

    seen: int = 0  # the longest start, in whole blocks, that an earlier prompt had too
    fate: Cause = Cause.NEW  # what became of that, if the rank knows nothing of it
    change: Change | None = None
    comparison: Comparison | None = None  # None if no response was named, or none of that name is remembered


class Reuse(NamedTuple):
    """A rank's account of a prompt that it has admitted."""

    tier: str  # from which its hit came, if it has one
    computed: Mapping[MissCause, int]
    precedent: Precedent


class Miss(NamedTuple):
    """The answer to "why did it miss?" for one prompt."""

    cause: Cause | None  # the costliest that is not new text, if there is one. None for a full hit
    tokens: Mapping[Cause, int]  # all that were computed
    change: Change | None

    @property
    def missed_tokens(self) -> int:
        """Those that could have been reused."""
        return sum(count for cause, count in self.tokens.items() if cause is not Cause.NEW)
