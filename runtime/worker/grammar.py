"""Constrained decoding with llguidance."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from warmstate.runtime.request import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

KEPT_GRAMMARS = 1024  # one that is dropped while its request waits is compiled again, in a step


@lru_cache(1)
def grammar_tokenizer(folder: Path, vocab: int, end_token_ids: frozenset[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(str(folder / "tokenizer.json"), n_vocab=vocab, eos_token=sorted(end_token_ids))


class GrammarCompiler:
    """Compiles on a thread of its own, so that a large schema stalls no stream."""

    def __init__(self, folder: Path, vocab: int) -> None:
        self._folder = folder
        self._vocab = vocab
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._lock = Lock()
        self._compiled = lru_cache(KEPT_GRAMMARS)(lambda grammar: self._thread.submit(self._compile, grammar))

    def compile(self, grammar: Grammar) -> "Future[LLMatcher]":
        with self._lock:
            return self._compiled(grammar._replace(after_token=None))

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher

        tokenizer = grammar_tokenizer(self._folder, self._vocab, grammar.end_token_ids)
        matcher = LLMatcher(tokenizer, grammar.text, log_level=0)
        matcher.compute_bitmask()  # the first mask is the slow one, and may be the one that fails
        return matcher


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, grammar: Grammar, compiled: "LLMatcher") -> None:
        self._matcher = compiled.deep_copy()
        self._end_token_ids = list(grammar.end_token_ids)
        self._awaited = grammar.after_token

    @property
    def error(self) -> str | None:
        return self._matcher.get_error().partition("\n")[0] or None

    def advance(self, token: int) -> None:
        if self._awaited is None:
            self._matcher.consume_token(token)
        elif token == self._awaited:
            self._awaited = None

    def mask(self, logits: Tensor) -> None:
        if self._awaited is not None:
            logits[self._end_token_ids] = -torch.inf  # thinking is free, but the answer must follow
            return
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        logits.masked_fill_(torch.from_numpy(bits[: len(logits)] == 0).to(logits.device), -torch.inf)
