"""Models that are split among workers, which are threads here."""

import pytest

from support.models import completion_error, token_ids
from support.shards import SplitLLM
from warmstate import SamplingParams

GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
EXACT = 2e-4


def cold_then_warm(llm):
    cold = llm.generate([token_ids(length) for length in (1, 40)], GREEDY)
    warm = llm.generate([c.prompt_token_ids + c.token_ids + token_ids(5) for c in cold], GREEDY)
    assert warm[1].cached_tokens >= 32
    return cold + warm


@pytest.mark.parametrize(
    ("name", "degree"),
    [(name, 2) for name in ("dense", "moe", "next", "granite_moe", "nemotron_latent", "lfm2_moe", "olmo")]
    + [("qwen3", 4)],  # it has two KV heads
)
def test_every_mixer_matches_transformers_cold_and_warm(model, name, degree):
    llm = SplitLLM(model(name), degree)
    assert llm.group.info.warnings == []
    assert max(completion_error(model(name), c) for c in cold_then_warm(llm)) < EXACT
