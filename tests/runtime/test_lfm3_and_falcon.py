"""What is peculiar to LFM3 and Falcon-H1. The tests of every family have the rest."""

import shutil

import pytest
from test_engine import EXACT, GREEDY, engine

from support.models import FALCON, completion_error, edit_config, token_ids
from warmstate.runtime.models.families.falcon_h1 import MULTIPLIER_COUNTS
from warmstate.runtime.models.opening import open_model


def test_sliding_layers_have_no_pages(model):
    dims = open_model(str(model("lfm3"))).dims
    assert {field.name: layers for field, layers in dims.cache_fields("token").items()} == {"kv": 1}
    assert {field.name: layers for field, layers in dims.cache_fields("slot").items()} == {"window": 2, "conv": 1}


def test_the_published_name_for_a_partial_rope_means_what_transformers_calls_proportional(model, tmp_path):
    full = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    ropes = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 10000}}
    published = edit_config(shutil.copytree(model("lfm3"), tmp_path / "copy"), rope_parameters=ropes)
    assert open_model(str(published)).ropes == open_model(str(model("lfm3"))).ropes


@pytest.mark.parametrize("name", ["lfm3", "falcon"])
def test_fp8_pages_change_only_the_rounding_and_a_hit_no_bit(model, name):
    llm, prompt = engine(model(name), kv_cache_dtype="fp8"), token_ids(70)
    cold, warm = (llm.generate([prompt], GREEDY)[0] for _ in range(2))
    assert llm._engine.worker.info.warnings == [] and warm.cached_tokens and warm.logprobs == cold.logprobs
    assert EXACT < completion_error(model(name), cold) < 0.5


def test_no_multiplier_of_the_tested_falcon_can_stand_in_for_another():
    values = [FALCON[key] if count > 1 else [FALCON[key]] for key, count in MULTIPLIER_COUNTS.items()]
    assert len({value for own in values for value in own} - {1}) == 14
