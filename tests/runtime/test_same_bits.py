"""On the native kernels, a reply depends on its own request and on nothing else."""

import functools
import random
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import constants

from support.drafts import force_drafts
from support.gguf_files import write_gguf
from warmstate import LLM, SamplingParams
from warmstate.kernels.cpu import _native

PRECISIONS = {"bf16": {}, "int8": {"quantization": "int8"}, "float32": {"dtype": "float32"}}
PRECISIONS |= {"int4": {"quantization": "int4"}, "fp8 kv": {"kv_cache_dtype": "fp8"}}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 0.5},  # repeats itself, so n-grams are often right
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {"temperature": 1, "min_p": 0.05, "frequency_penalty": -0.5, "logit_bias": {17: 4}},
    {"temperature": 0.3, "stop_token_ids": range(100, 160), "min_tokens": 3},
    {"temperature": 0, "stop": [" w7", "5 w4"]},
]


@pytest.fixture(scope="module")
def model(model, tmp_path_factory):
    """Adds a GGUF file in Q4_0 to the usual models."""
    file = write_gguf(tmp_path_factory.mktemp("gguf"), "qwen35moe", GGMLQuantizationType.Q4_0, draft_head=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        yield lambda name: file if name == "gguf" else model(name)


@pytest.fixture(scope="module")
def lone(model):
    """Gives an engine that has no cache and no drafts, for one request at a time."""

    @functools.cache
    def load(name, precision):
        options = {"enable_prefix_caching": False, "speculative_config": {"method": "none"}, "max_num_seqs": 1}
        return LLM(
            model(name), device="cpu", cache_memory="8MiB", max_model_len=1024, **PRECISIONS[precision], **options
        )

    return load


def draw_engine(rng, folder, precision, scratch):
    tiers = rng.choice([{}, {"host_cache_memory": "8MiB"}, {"disk_cache": scratch}])
    llm = LLM(
        folder,
        device="cpu",
        cache_memory=rng.choice(["512KiB", "768KiB", "16MiB"]),
        max_model_len=1024,
        max_num_seqs=rng.choice([2, 4]),
        max_num_batched_tokens=rng.choice([13, 64, 512]),
        block_size=rng.choice([12 if "qwen4" in folder.name else 5, 16]),  # its pages hold whole groups of four
        enforce_eager=rng.random() < 0.25,
        speculative_config={
            "method": rng.choice(["auto", "mtp", "ngram"]),
            "num_speculative_tokens": rng.choice([1, 3, 7]),
            "prompt_lookup_min": 1,
        },
        **PRECISIONS[precision],
        **tiers,
    )
    llm._engine.worker.memory.bytes.fill_(0xFF)
    return force_drafts(llm, lambda most: rng.choice([most, rng.randint(0, most)]))


def draw_turn(rng, histories):
    """Continues, edits or begins a conversation."""
    history = rng.choice(histories)
    kept = rng.choice([history, history, history[: rng.randint(0, len(history))]])[:600]
    added = [rng.randrange(10, 1000) for _ in range(rng.choice([1, 7, 40, 270]))]
    quoted = kept[len(kept) // 2 :][:3]
    settings = {"max_tokens": rng.choice([3, 20, 45]), "seed": rng.getrandbits(32), "logprobs": rng.choice([0, 3])}
    return kept + added + quoted, SamplingParams(ignore_eos=True, **settings, **rng.choice(SAMPLINGS))


@pytest.mark.parametrize(
    ("name", "precision", "engines"),
    [("mtp", "bf16", 4), ("mtp", "int8", 4), ("mtp", "float32", 1), ("mtp_moe", "bf16", 2), ("mtp_moe", "int8", 2)]
    + [("mtp_moe", "int4", 1), ("gguf", "bf16", 1), ("mtp", "fp8 kv", 1)]
    + [("qwen4_mtp", "bf16", 2), ("qwen4_mtp", "fp8 kv", 1), ("qwen4", "int8", 1), ("qwen4_moe", "int4", 1)]
    + [("kimi", "bf16", 1), ("ling", "int8", 1)]
    + [
        (name, precision, 1)
        for name in ("granite_moe", "nemotron", "lfm2", "olmo", "lfm3", "falcon_norm", "llama")
        for precision in ("bf16", "int8")
    ],
)
def test_no_schedule_hit_or_draft_changes_a_bit(model, lone, tmp_path, name, precision, engines):
    rng, hits, proposed = random.Random(f"{name} {precision}"), 0, 0
    for number in range(engines):
        llm, histories = draw_engine(rng, model(name), precision, tmp_path / str(number)), [[]]
        for _ in range(5):
            prompts, params = zip(*(draw_turn(rng, histories) for _ in range(rng.choice([1, 2, 5]))), strict=True)
            _native.set_threads(rng.randint(1, 3))
            completions = llm.generate(prompts, params)
            _native.set_threads(1)
            for prompt, own, completion in zip(prompts, params, completions, strict=True):
                assert [replace(completion, cached_tokens=0)] == lone(name, precision).generate([prompt], own)
                histories.append(prompt + completion.token_ids)
                hits += completion.cached_tokens
        proposed += llm.cache_stats()["drafts"]["proposed"]
    assert hits and proposed
