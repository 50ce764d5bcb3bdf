"""Turns a prompt and its parameters into a request, or refuses them."""

import random
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace

from xxhash import xxh3_64_intdigest

from warmstate.cache.hashing import HashedTokens, ImageMark, PrefixHash, root_hash
from warmstate.cache.ops import SaveKind
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.protocol.config import Capacity
from warmstate.runtime.protocol.errors import ContextLengthError, RequestError, StartupError
from warmstate.runtime.protocol.grammar import Grammar, Vocabulary
from warmstate.runtime.protocol.images import PromptImage
from warmstate.runtime.protocol.reply_format import ThinkBlock
from warmstate.runtime.protocol.request import Request, SamplingParams
from warmstate.runtime.text.tokenizer import Tokenizer


class Intake:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, capacity: Capacity, seed: object = None) -> None:
        """With a `seed`, the requests that have none of their own get the same ones in every run."""
        if max(tokenizer.eos_token_ids, default=0) >= spec.dims.vocab:
            raise StartupError(
                f"in {spec.tokenizer_folder / 'tokenizer_config.json'}, eos_token is outside the vocabulary"
            )
        self.spec = spec
        self.tokenizer = tokenizer
        self.max_length = capacity.max_model_len
        self.end_token_ids = spec.eos_token_ids | tokenizer.eos_token_ids
        self.vocabulary = Vocabulary(
            spec.tokenizer_folder, spec.identity.tokenizer, spec.dims.vocab, self.end_token_ids
        )
        self._seeds = random.Random(None if seed is None else str(seed))
        self._max_logprobs = min(capacity.max_logprobs, spec.dims.vocab)
        self.tag = capacity.tag
        self._block_size = capacity.layout.block_size

    def prompt(
        self,
        prompt: str | Sequence[int],
        cache_salt: str | None = None,
        add_special_tokens: bool = True,
        images: Sequence[PromptImage] = (),
        adapter: str | None = None,
    ) -> HashedTokens:
        """Names a prompt's tokens by all that will compute them. `adapter` is a digest."""
        ids = (
            self.tokenizer.encode(prompt, self.max_length, add_special_tokens).ids
            if isinstance(prompt, str)
            else prompt
        )
        if not len(ids):
            raise RequestError("the prompt is empty", "prompt")
        if len(ids) > self.max_length:
            raise ContextLengthError.of(self.max_length, f"the prompt has {len(ids)}")
        self.check_ids(ids, "prompt")
        marks = tuple(ImageMark(image.start, image.digest) for image in images)
        return HashedTokens(self.root(cache_salt, adapter), self._block_size, ids, marks)

    def root(self, cache_salt: str | None, adapter: str | None = None) -> PrefixHash:
        return root_hash(self.spec.identity.config, cache_salt, self.tag, adapter)

    def check_ids(self, ids: Collection[int], param: str) -> None:
        vocab = self.spec.dims.vocab
        if len(ids) and not 0 <= min(ids) <= max(ids) < vocab:
            raise RequestError(f"{param} has a token id outside the vocabulary, 0 to {vocab - 1}", param)

    def check_logprobs(self, count: int | None, param: str) -> None:
        if (count or 0) > self._max_logprobs:
            raise RequestError(f"{param} must be at most {self._max_logprobs}, which max_logprobs sets", param)

    def requests(
        self,
        prompt: HashedTokens,
        params: SamplingParams,
        grammar: Grammar | None = None,
        hints: tuple[tuple[int, SaveKind], ...] = (),
        *,
        think_block: ThinkBlock | None = None,
        priority: int = 0,
        end_ids: frozenset[int] = frozenset(),
        images: tuple[PromptImage, ...] = (),
        adapter: str | None = None,
    ) -> list[Request]:
        """Makes a request for each of the `n` continuations of a prompt. `end_ids` add to the model's end tokens."""
        params = self._fit(params, prompt)
        self.check_logprobs(params.logprobs, "logprobs")
        self.check_logprobs(params.prompt_logprobs, "prompt_logprobs")
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        room = self.max_length - len(prompt)
        max_tokens = max(room, 1) if params.max_tokens is None else params.max_tokens
        if max_tokens > room:
            asked = f"the prompt has {len(prompt)} where max_tokens is {max_tokens}"
            raise ContextLengthError.of(self.max_length, asked, "max_tokens")
        # A finished grammar allows only an end token, so with a grammar that stops the reply despite `ignore_eos`.
        stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not grammar else self.end_token_ids | end_ids
        )
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        seeds = [xxh3_64_intdigest(b"%d/%d" % (seed, choice)) for choice in range(params.n)]
        shared = stop_ids, grammar, hints, think_block, priority
        return [
            Request(uuid.uuid4().hex, prompt, params, max_tokens, seed, *shared, images=images, adapter=adapter)
            for seed in seeds
        ]

    def _fit(self, params: SamplingParams, prompt: HashedTokens) -> SamplingParams:
        """Lowers `max_tokens` to the server's limit, and to what the context has room for if that is anything."""
        room = self.max_length - len(prompt)
        wanted = room if params.max_tokens is None else params.max_tokens
        most = min(room, self.spec.max_new_tokens or room)
        if not 0 < most < wanted:
            return params
        return replace(params, max_tokens=most, min_tokens=min(params.min_tokens, most))
