"""The engine as a library."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from warmstate.cache.tiers.messages import Rescan, describe_failed_reset
from warmstate.runtime.chat.events import Event, Text
from warmstate.runtime.chat.reply import ReplyReader
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.engine import Engine
from warmstate.runtime.errors import RequestError, StartupError
from warmstate.runtime.hub import open_model
from warmstate.runtime.intake import Intake
from warmstate.runtime.request import FinishReason, Output, SamplingParams, TokenLogprob
from warmstate.runtime.tokenizer import Tokenizer
from warmstate.runtime.worker.sizing import fit_config
from warmstate.runtime.worker.startup import start_worker

log = logging.getLogger(__name__)


@dataclass
class Completion:
    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # from the second token on
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None  # set if the finish reason is "error"

    def _extend(self, output: Output, events: list[Event]) -> None:
        self.text += "".join(event.text for event in events if isinstance(event, Text))
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.cached_tokens, self.finish_reason, self.error = output.cached_tokens, output.finish_reason, output.error


class LLM:
    """One rank in this process, with no Ray. Its cache lasts from call to call. Not thread-safe.

    `options` are the flags of `warmstate serve` that concern one rank, with underscores.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig(**options)
        if config.tensor_parallel_size > 1:
            raise StartupError("tensor_parallel_size needs worker processes, which only `warmstate serve` starts")
        spec = open_model(os.fspath(model))
        config, tokenizer = fit_config(config, spec), Tokenizer(spec.folder)
        with tqdm(total=100, desc="Loading", unit="%", disable=None, leave=False) as bar:
            worker = start_worker(spec, config, lambda share: bar.update(int(100 * share) - bar.n))
        for warning in worker.info.warnings:
            log.warning(warning)
        self._engine = Engine(worker, config)
        self._intake = Intake(spec, tokenizer, worker.info.capacity)

    def generate(
        self,
        prompts: str | Sequence[str | Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        cache_salt: str | None = None,
    ) -> list[Completion]:
        """Completes one text, or a list of texts and token-id lists, batched. Results keep the order."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or any(isinstance(prompt, int) for prompt in prompts):
            raise RequestError("give a list of prompts, and one SamplingParams for all or for each", "prompts")
        intake, scheduler = self._intake, self._engine.scheduler
        requests = [intake.requests(intake.prompt(p, cache_salt), s)[0] for p, s in zip(prompts, each, strict=True)]
        completions = {request.id: Completion(request.prompt.ids.tolist()) for request in requests}
        readers = {request.id: ReplyReader(intake.tokenizer, request) for request in requests}
        self._engine.worker.mover.submit(Rescan())
        try:
            for request in requests:
                scheduler.add(request)
            while not scheduler.is_idle:
                for output in self._engine.step():
                    completions[output.request_id]._extend(output, readers[output.request_id].feed(output))
                    if output.finish_reason:
                        scheduler.abort(output.request_id)
        finally:
            for request in requests:
                scheduler.abort(request.id)
        self._engine.run_until_idle()
        return list(completions.values())

    def cache_stats(self) -> dict[str, Any]:
        return dict(self._engine.scheduler.report())

    def reset_cache(self) -> None:
        """Empties every tier. Raises OSError if entries are left on disk, which are then no longer used."""
        caches = self._engine.scheduler.caches
        caches.reset()
        self._engine.run_until_idle()
        if caches.clear_error:
            raise OSError(describe_failed_reset(caches.clear_error))
