"""What the worker keeps of a running sequence, and the penalties, biases and masks on its logits."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xxhash import xxh32_intdigest

from warmstate.kernels.interface import NO_ADAPTER, BatchRow
from warmstate.kernels.sampling import NO_EDIT, Draw, Edit
from warmstate.runtime.models.adapters.bank import LoadedAdapter
from warmstate.runtime.protocol.reply_format import ThinkingState
from warmstate.runtime.protocol.step import Join, Row, RowResult, RowStatus
from warmstate.runtime.worker.grammar import Constraint, GrammarCompiler, allowing
from warmstate.runtime.worker.images import SequenceImages

GREEDY_BELOW = 1e-5
LAST_RESORT = -1e6  # a bias after which a token is drawn only if a grammar leaves nothing else


class RunningSequence:
    def __init__(self, join: Join, grammars: GrammarCompiler, adapter: LoadedAdapter | None = None) -> None:
        self._adapter = adapter  # which keeps it loaded
        self.adapter_place = adapter.place if adapter else NO_ADAPTER
        self.params = p = join.params
        self.prompt_length = join.prompt_length
        self.token_ids = array("i", join.token_ids[: join.prompt_length])
        self.scored_length, self.scored_hidden = join.scored_length, join.scored_hidden
        self.images = SequenceImages(join.images) if join.images else None
        self.pages = array("i")
        self.num_computed = 0  # after the last row that was launched
        self.halted = False  # rows that are already on their way are skipped
        self.stop_ids = join.stop_ids
        self.constraint = Constraint(join.grammar, grammars.compile(join.grammar).result()) if join.grammar else None
        self._thinking = ThinkingState(join.think_block) if join.think_block else None
        self._max_length = join.max_length
        self._seed = join.seed
        is_greedy = p.temperature < GREEDY_BELOW or p.top_p == 0
        self._draw = 0 if is_greedy else p.temperature, min(max(p.top_k, 0), 1 << 30), p.top_p, p.min_p

        self._is_penalized = bool(p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1)
        self._has_rules = any((join.grammar, join.think_block, p.logit_bias, p.min_tokens))
        self._counts = array("i")  # as in `Edit`
        self._count_places: dict[int, int] = {}
        self._penalties = NO_EDIT
        if self._is_penalized:
            self._penalties = Edit(self._counts, p.presence_penalty, p.frequency_penalty, p.repetition_penalty)
        if p.repetition_penalty != 1:
            for token in set(self.token_ids):
                self._count(token, 0)
        for token in join.token_ids[join.prompt_length :]:
            self.append(token)

    @property
    def tokens_left(self) -> int:
        """How many more may be sampled."""
        return self._max_length - len(self.token_ids)

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        if self._is_penalized:
            self._count(token, 1)
        if token in self.stop_ids:
            self.halted = True
        elif self._thinking and self._thinking.advance(token):
            if self.constraint:
                self.constraint.advance_in_thinking(token, token == self._thinking.block.call_token)
        elif self.constraint:
            self.constraint.advance(token)

    def draw(self, ahead: int = 0) -> Draw:
        """Says how to sample the next token, or the one `ahead` of it.

        The noise depends on the seed and the position alone, so a restart or a draft repeats it.
        """
        return Draw(*self._draw, xxh32_intdigest(b"%d@%d" % (self._seed, len(self.token_ids) + ahead)))

    def masks_depend_on(self, num_drafts: int) -> bool:
        """Whether `edits` must know which tokens that many drafts are. Penalties find them on the device."""
        return bool(self.constraint or (self._thinking and self._thinking.may_force_within(num_drafts)))

    def edits(self, drafts: Sequence[int], place: int) -> list[Edit]:
        """Gives the edit for the next token, and one for the token after each draft. Those lie at `place` in the batch.

        The list ends early at a draft that the grammar rejects, or that may open or close the think block.
        """
        if not drafts and not self._has_rules:
            return [self._penalties]
        masks = self._masks(drafts) if self.masks_depend_on(len(drafts)) else [None] * (1 + len(drafts))
        edits = []
        for ahead, mask in enumerate(masks):
            edit, biases = self._penalties, self.biases(ahead)
            if self._is_penalized:
                edit = edit._replace(drafts=range(place, place + ahead))
            if biases or mask:
                edit = edit._replace(biases=biases, mask=mask)
            edits.append(edit)
        return edits

    def biases(self, ahead: int) -> Mapping[int, float]:
        """Gives what is added to the logits of the next token, or of the one `ahead` of it."""
        biases = self.params.logit_bias or {}
        if len(self.token_ids) + ahead - self.prompt_length < self.params.min_tokens:
            biases = {**biases, **dict.fromkeys(self.stop_ids, LAST_RESORT)}
        if self.constraint and self._thinking and self._thinking.is_open:
            # The grammar starts at the token after the closing tag, so it would miss text in the tag's last token.
            banned = *self.constraint.banned_in_thinking(), *self._thinking.overruns(ahead)
            biases = {**biases, **dict.fromkeys(banned, -math.inf)}
        return biases

    def _masks(self, drafts: Sequence[int]) -> Sequence[bytes | None]:
        thinking, constraint = self._thinking, self.constraint
        if thinking and thinking.is_open:
            plain = 0 if constraint and constraint.follows_calls else thinking.count_before_tag(drafts)
            forced = map(thinking.forced_token, range(1 + plain))
            return [None if token is None else allowing(token) for token in forced]
        if thinking and thinking.may_open and thinking.block.opening:
            if not constraint:
                return [None]
            mask, token = constraint.masks([])[0], thinking.block.opening.next_token(thinking.begun)
            return [mask if token is None else allowing(token, mask)]
        return constraint.masks(drafts) if constraint else [None] * (1 + len(drafts))

    def _count(self, token: int, times: int) -> None:
        place = self._count_places.setdefault(token, len(self._counts) + 1)
        if place < len(self._counts):
            self._counts[place] += times
        else:
            self._counts.fromlist([token, times])


@dataclass(slots=True)
class ActiveRow:
    """A row that is being run, with all that belongs to it."""

    order: Row
    seq: RunningSequence
    batch_row: BatchRow
    result: RowResult
    drafts: Sequence[int] = ()

    @property
    def max_drafts(self) -> int:
        return min(self.order.max_drafts, self.seq.tokens_left - 1)

    def fail(self, error: str) -> None:
        self.seq.halted = True
        self.result.status = RowStatus.FAILED
        self.result.error = error
