"""A request while a rank has it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from warmstate.cache.ops import CachedSequence
from warmstate.runtime.request import FinishReason, Output, Request, TokenLogprob
from warmstate.runtime.step import Join, RowResult


class Exit(Enum):
    """Why a running sequence will give up its memory, once no step in flight names it."""

    FINISHED = auto()
    DROPPED = auto()  # aborted or failed
    PREEMPTED = auto()
    RESTART = auto()  # its state is in doubt


@dataclass(eq=False, kw_only=True)
class Sequence(CachedSequence):
    request: Request
    arrival: int
    cached_tokens: int | None = None  # set at its first admission
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    setbacks: int = 0  # failed restores and failed steps
    failed_steps: int = 0

    # These describe one stay in the running set.
    session: int = -1
    pages_sent: int = 0
    rows_in_flight: int = 0
    decoding: bool = False  # all known tokens are scheduled
    tainted: bool = False  # whatever is still in flight is worthless
    exit: Exit | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @property
    def max_length(self) -> int:
        return self.prompt_length + self.request.max_tokens

    @property
    def decodes_left(self) -> int:
        """The last token sampled is never fed."""
        return max(0, self.max_length - 1 - self.num_scheduled) if self.decoding and not self.exit else 0

    @property
    def tokens_to_prefill(self) -> int:
        """By the router's prediction, while it waits."""
        if self.pages:
            return max(0, self.prompt_length - self.num_computed)
        return len(self.tokens) - self.request.route.expected_hit

    @property
    def is_prefilling(self) -> bool:
        return not self.decoding and not self.exit

    @property
    def scores_prompt(self) -> bool:
        return self.request.params.prompt_logprobs is not None and len(self.tokens) == self.prompt_length

    def join(self, session: int) -> Join:
        self.session, self.pages_sent, self.decoding, self.tainted, self.exit = session, 0, False, False, None
        self.prompt_logprobs = []
        request = self.request
        return Join(
            session=session,
            params=request.params,
            seed=request.seed,
            stop_ids=request.stop_ids,
            grammar=request.grammar,
            token_ids=self.tokens.ids[:],
            prompt_length=self.prompt_length,
            think_block=request.think_block,
        )

    def accept(self, result: RowResult) -> Output | None:
        """Takes a committed row's tokens. There is an output once the prompt is done."""
        self.tokens.extend(result.token_ids)
        self.prompt_logprobs += result.prompt_logprobs
        reason: FinishReason | None = None
        if result.token_ids and result.token_ids[-1] in self.request.stop_ids:
            reason = "stop"
        elif len(self.tokens) >= self.max_length and self.num_computed >= self.prompt_length:
            reason = "length"
        elif not result.token_ids:
            return None
        scores, self.prompt_logprobs = self.prompt_logprobs, []
        return Output(self.request.id, result.token_ids, self.cached_tokens or 0, result.logprobs, scores, reason)

    def failure(self, error: str | None) -> Output:
        return Output(self.request.id, [], self.cached_tokens or 0, finish_reason="error", error=error)
