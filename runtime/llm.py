"""The engine as a library."""

import copy
import gc
import json
import logging
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from warmstate.cache.tiers.messages import Rescan, describe_failed_reset
from warmstate.runtime.models.adapters.on_demand import OnDemandAdapters
from warmstate.runtime.models.adapters.opening import open_adapters, open_model_or_adapter, with_adapters
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.updates import keep_first_version, prepare_update
from warmstate.runtime.protocol import values
from warmstate.runtime.protocol.adapters import LoRARequest, read_modules
from warmstate.runtime.protocol.errors import RequestError, StartupError
from warmstate.runtime.protocol.grammar import Grammar
from warmstate.runtime.protocol.options import describe_unquantised, from_json, is_checkpoint_format, read_options
from warmstate.runtime.protocol.request import SamplingParams
from warmstate.runtime.protocol.values import Json, format_size
from warmstate.runtime.text.conversation import ChatRequest, GrammarSpec, TextRequest
from warmstate.runtime.text.grammars.schemas import check_limits
from warmstate.runtime.text.intake import Intake
from warmstate.runtime.text.preparer import ChoiceGroup, Preparer
from warmstate.runtime.text.prompts.template import ChatTemplate
from warmstate.runtime.text.replies.completion import Collector, Completion
from warmstate.runtime.text.tokenizer import Tokenizer
from warmstate.runtime.weights.copies import Copies
from warmstate.runtime.worker.engine import Engine
from warmstate.runtime.worker.sizing.fitting import fit_config
from warmstate.runtime.worker.startup import start_worker

log = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | str | Sequence[LoRARequest | str | None] | None  # a str is a name in `lora_modules`
TextPrompt = str | Mapping[str, Any]  # a mapping has "prompt" or "prompt_token_ids", as in vLLM


class LLM:
    """One rank in this process, with no Ray. Its cache lasts from call to call. Not thread-safe.

    The options are the flags of `warmstate serve` that concern one rank, with underscores.
    """

    _is_closed = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        hf_overrides: Json | str | None = None,
        language_model_only: bool = False,
        mmproj: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        keep_tool_order: bool = False,
        lora_modules: Mapping[str, str | os.PathLike[str]] | Sequence[str | Json] | None = None,
        seed: int | None = None,
        trust_remote_code: bool = False,  # no model here needs its own code, and none is ever run
        **options: Any,
    ) -> None:
        config, image_config = read_options(options)
        if config.tensor_parallel_size > 1:
            raise StartupError("tensor_parallel_size needs worker processes, which only `warmstate serve` starts")
        if isinstance(hf_overrides, str):
            hf_overrides = from_json("hf_overrides", hf_overrides)
        if not isinstance(hf_overrides, dict | None):
            raise StartupError("hf_overrides must be a dict, or one in JSON")
        tower = Path(mmproj) if mmproj else None
        name, modules = os.fspath(model), read_modules(lora_modules or {})
        opened = open_model_or_adapter(name, revision, hf_overrides, (), language_model_only, tower)
        if is_checkpoint_format(options.get("quantization")) and not opened.spec.is_quantized:
            log.warning(describe_unquantised(name, options["quantization"]))
        adapters = open_adapters(opened, [name], modules, config)
        spec, config = with_adapters(opened.spec.with_image_limit(image_config), config, adapters)
        self._copies = Copies(config.updates_dir) if config.enable_weight_updates else None
        spec = keep_first_version(spec, self._copies) if self._copies else spec
        config, tokenizer = fit_config(config, spec), Tokenizer(spec.tokenizer_folder)
        template = ChatTemplate(
            tokenizer,
            os.fspath(chat_template) if chat_template else opened.chat_template,
            keep_tool_order=keep_tool_order,
        )
        with tqdm(total=100, desc="Loading", unit="%", disable=None, leave=False) as bar:
            worker = start_worker(spec, config, lambda share: bar.update(int(100 * share) - bar.n))
        for warning in worker.info.warnings:
            log.warning(warning)
        if host_cache := worker.info.capacity.host_cache_bytes:
            log.info("the cache has %s in host memory", format_size(host_cache))
        self._engine = Engine(worker, config)
        self._adapters = OnDemandAdapters(worker.adapters, config, adapters, name)
        self._intake = Intake(spec, tokenizer, worker.info.capacity, seed)
        self._preparer = Preparer(self._intake, template, image_config)

    def generate(
        self,
        prompts: TextPrompt | Sequence[TextPrompt | Sequence[int]],
        params: Params = None,
        *,
        sampling_params: Params = None,
        lora_request: Adapters = None,
        cache_salt: str | None = None,
        use_tqdm: bool | None = None,
    ) -> list[Completion]:
        """Completes one text, or a list of texts and token-id lists, batched.

        The results keep the order, with `n` in a row for each prompt. By default only a terminal gets a progress bar.
        """
        self._check_open()
        batch = [prompts] if isinstance(prompts, str | Mapping) else values.items("prompts", prompts)
        if any(map(values.is_number, batch)):
            raise RequestError("give a list of prompts: token ids go in a list of their own", "prompts")
        each = _one_for_each(params, sampling_params, len(batch))
        completions = self._run(self._prepare("prompt", batch, _read_prompt, each, cache_salt, lora_request), use_tqdm)
        texts = (_text_of(prompt) for prompt, one in zip(batch, each, strict=True) for _ in range(one.n))
        return [replace(completion, prompt=text) for completion, text in zip(completions, texts, strict=True)]

    def chat(
        self,
        messages: Sequence[Json] | Sequence[Sequence[Json]],
        params: Params = None,
        *,
        sampling_params: Params = None,
        lora_request: Adapters = None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        schema: Json | None = None,
        chat_template_kwargs: Json | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool | None = None,
    ) -> list[Completion]:
        """Answers one conversation, or a list of them, as `generate` does prompts. All is in OpenAI's form.

        What `params` leaves unset is as the model's generation config says, and a reply runs until it ends.
        """
        from warmstate.runtime.text.messages import read_messages, read_settings  # `generate` runs without pydantic

        self._check_open()
        batch = values.items("messages", messages)
        if batch and isinstance(batch[0], Mapping):
            batch = [batch]
        switches = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        settings = read_settings(tools, tool_choice, schema, chat_template_kwargs, **switches)

        def read(conversation: object) -> ChatRequest:
            return replace(settings, messages=read_messages(conversation))

        defaults = {"max_tokens": None, **self._intake.spec.sampling_defaults}
        each = [one.with_defaults(defaults) for one in _one_for_each(params, sampling_params, len(batch))]
        return self._run(self._prepare("conversation", batch, read, each, cache_salt, lora_request), use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers has it. It is a copy, since padding and truncation change one."""
        self._check_open()
        return self._callers_tokenizer

    def cache_stats(self) -> dict[str, Any]:
        self._check_open()
        return dict(self._engine.scheduler.report())

    def reset_cache(self) -> None:
        """Empties every tier. Raises OSError if entries are left on disk, which are then no longer used."""
        self._check_open()
        caches = self._engine.scheduler.caches
        self._engine.scheduler.reset()
        self._engine.run_until_idle()
        if caches.tiers.clear_error:
            raise OSError(describe_failed_reset(caches.tiers.clear_error))

    def reset_prefix_cache(self) -> bool:
        """vLLM's name for `reset_cache`."""
        self.reset_cache()
        return True

    def update_weights(self, path: str | os.PathLike[str]) -> None:
        """Loads the safetensors in a folder in place of the model's. Raises ValueError, and changes nothing, if bad."""
        self._check_open()
        config, old = self._engine.config, self._intake.spec
        copies = self._copies = self._copies or Copies(config.updates_dir)
        new, warnings = prepare_update(old, os.fspath(path), config, copies)
        try:
            self._load(new)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold what had been loaded
            copies.delete(new.weights_copy)
            self._load(old)
            raise
        copies.delete(old.weights_copy)
        for warning in warnings:
            log.warning(warning)

    def close(self) -> None:
        """Frees the weights and the cache, and ends the threads. A second call does nothing."""
        if self._is_closed:
            return
        self._engine.worker.close()
        back_end = type(self._engine.worker.kernels)
        vars(self).clear()
        self._is_closed = True
        gc.collect()  # graphs and callbacks refer to their owners
        back_end.release_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise RequestError("this LLM has been closed")

    @cached_property
    def _callers_tokenizer(self) -> Any:
        return copy.deepcopy(self._intake.tokenizer.hf)

    def _load(self, spec: ModelSpec) -> None:
        self._engine.replace_weights(spec)
        self._intake.spec, self._intake.tag = spec, self._engine.worker.info.capacity.tag

    def _prepare(
        self,
        item_name: str,
        batch: list[Any],
        read: Callable[[object], ChatRequest | TextRequest],
        params: list[SamplingParams],
        cache_salt: str | None,
        lora_request: Adapters,
    ) -> list[ChoiceGroup]:
        """Makes the requests of a whole batch before any runs. An error names the item that caused it."""
        if not isinstance(cache_salt, str | int | None):
            raise values.wrong_type("cache_salt", "a str", cache_salt)
        grammars: dict[str, Grammar | None] = {}
        groups, adapters = [], self._adapters.for_each(lora_request, len(batch), self._intake.spec)
        for index, item in enumerate(batch):
            try:
                [prompt] = self._preparer.prompts(read(item), cache_salt, adapters[index])
                key = json.dumps(prompt.grammar)
                if key not in grammars:
                    grammars[key] = self._grammar(prompt.grammar) if prompt.grammar else None
                groups.append(prompt.readers(params[index], grammars[key]))
            except RequestError as error:
                error.args = (f"{item_name} {index}: {error}",)
                raise
        return groups

    def _grammar(self, spec: GrammarSpec) -> Grammar:
        """Writes and compiles a grammar in this process. A server does so in another, since it cannot trust one."""
        from warmstate.runtime.protocol.grammar import load_tokenizer
        from warmstate.runtime.text.grammars.writer import check_compiled, write_grammar

        check_limits(spec)
        vocabulary = self._intake.vocabulary
        grammar = Grammar(write_grammar(spec, load_tokenizer(vocabulary)), vocabulary.end_token_ids)
        check_compiled(self._engine.worker.grammars.compile(grammar).result(), spec)
        return grammar

    def _run(self, groups: list[ChoiceGroup], use_tqdm: bool | None) -> list[Completion]:
        scheduler = self._engine.scheduler
        collectors = {reader.request.id: Collector(reader, i) for group in groups for i, reader in enumerate(group)}
        disable = None if use_tqdm is None else not use_tqdm
        self._engine.worker.mover.submit(Rescan())
        try:
            for group in groups:
                scheduler.add(*(reader.request for reader in group))
            with tqdm(total=len(collectors), desc="Generating", unit="reply", disable=disable, leave=False) as bar:
                while not scheduler.is_idle:
                    for output in self._engine.step():
                        collectors[output.request_id].add(output)
                        if output.finish_reason:
                            scheduler.abort(output.request_id)
                            bar.update()
        finally:
            for request_id in collectors:
                scheduler.abort(request_id)
        self._engine.run_until_idle()
        return [collector.completion for collector in collectors.values()]


def _one_for_each(params: Params, sampling_params: Params, count: int) -> list[SamplingParams]:
    if params is None:
        params = sampling_params
    elif sampling_params is not None:
        raise RequestError("params and sampling_params are two names for one argument: give only one", "params")
    each = params if isinstance(params, Sequence) else [params or SamplingParams()] * count
    for one in each:
        values.of_type("params", one, SamplingParams)
    if len(each) != count:
        raise RequestError("give a list of prompts, and one SamplingParams for all or for each", "prompts")
    return list(each)


def _text_of(prompt: object) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def _read_prompt(prompt: object) -> TextRequest:
    if isinstance(prompt, Mapping):
        given = {key: value for key, value in prompt.items() if value is not None}
        for key in given.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError(f"a prompt takes the keys prompt and prompt_token_ids, and not {key!r}", "prompt")
        if "prompt_token_ids" in given:
            return TextRequest(prompts=[values.token_ids("prompt_token_ids", given["prompt_token_ids"])])
        prompt = given.get("prompt")
    return TextRequest(prompts=[prompt if isinstance(prompt, str) else values.token_ids("prompt", prompt)])
