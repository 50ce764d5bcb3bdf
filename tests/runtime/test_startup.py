import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from support.models import edit_config, edit_tensors, token_ids
from warmstate import LLM, SamplingParams, StartupError
from warmstate.runtime.protocol.values import parse_size
from warmstate.runtime.worker.sizing import fitting
from warmstate.runtime.worker.sizing.fitting import default_cpu_cache


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def generation(**fields):
    return lambda folder: (folder / "generation_config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("dense", lambda f: edit_config(f, model_type="rwkv7"), "unknown architecture 'rwkv7'"),
        ("dense", lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        ("dense", lambda f: edit_config(f, hidden_size="wide"), "not a valid qwen3_5 config"),
        ("dense", lambda f: edit_config(f, hidden_size=64), "has shape"),
        ("dense", lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}), "hqq checkpoints"),
        ("dense", lambda f: edit_config(f, attention_bias=True), "attention_bias"),
        ("dense", lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
        ("dense", lambda f: edit_tensors(f, lambda t: t | {"model.extra": torch.ones(1)}), "unknown .* model.extra"),
        ("dense", lambda f: edit_tensors(f, lambda t: {n: t[n] for n in t if "A_log" not in n}), "lacks .*A_log"),
        ("dense", generation(top_p=7), "generation_config.json, top_p must be between 0 and 1: it is 7"),
        ("dense", generation(temperature="0.6"), "generation_config.json, temperature must be a number"),
        ("dense", generation(top_k=0.5), "generation_config.json, top_k must be a whole number"),
        ("dense", generation(eos_token_id="</s>"), "generation_config.json, eos_token_id must be .* it is '</s>'"),
        ("dense", generation(eos_token_id=[2, [3]]), "generation_config.json, eos_token_id must be a token id"),
        ("dense", generation(eos_token_id=[2, 1000]), "generation_config.json, eos_token_id 1000 is outside"),
        ("dense", lambda f: edit_config(f, eos_token_id=1000), "/config.json, eos_token_id 1000 is outside"),
        ("dense", lambda f: edit_config(f, eos_token_id=-1), "/config.json, eos_token_id must be a token id"),
        ("dense", lambda f: edit_config(f, eos_token_id="</s>"), "/config.json.*eos_token_id.*</s>"),
        ("published", lambda f: edit_config(f, eos_token_id="</s>"), "/config.json, eos_token_id must be a token id"),
        ("dense", lambda f: edit_config(f, rms_norm_eps=-1.0), "/config.json .* epsilon of -1"),
        ("llama", lambda f: edit_config(f, rope_parameters={"rope_theta": 0}), "/config.json .* rope_theta"),
        ("published", lambda f: (f / "part-1.safetensors").unlink(), "part-1.safetensors is missing"),
        ("published", lambda f: truncate(f / "part-2.safetensors"), "part-2.safetensors is truncated"),
    ],
)
def test_a_damaged_model_is_named_in_one_line(model, tmp_path, name, damage, cause):
    damage(shutil.copytree(model(name), tmp_path / "model"))
    with pytest.raises(StartupError, match=cause) as error:
        LLM(tmp_path / "model", cache_memory="4MiB")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_memory": "10KiB"}, "too little memory"),
        ({"cache_memory": "900TiB", "device": "cpu"}, "too little memory"),
        ({"cache_memory": "lots"}, "not a size"),
        ({"cache_policy": "mru"}, "adaptive, lru, sparse"),
        ({"max_model_len": 10**6}, "allows 32768"),
        ({"block_size": 0}, "at least 1"),
    ],
)
def test_impossible_settings_are_named(model, options, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(model(), **options)


def test_a_small_budget_lowers_the_length_limit_and_says_so(model, caplog):
    llm = LLM(model(), cache_memory="1MiB")
    assert f"lowers the length limit from 32768 to {llm._intake.max_length} tokens" in caplog.text


def test_the_default_cache_grows_with_the_machine():
    assert [default_cpu_cache(room << 30) >> 30 for room in (2, 8, 12, 64, 512)] == [1, 4, 4, 16, 128]


def test_the_default_cache_takes_its_memory_as_it_fills(model, monkeypatch):
    size = 512 << 20
    monkeypatch.setattr(fitting, "default_cpu_cache", lambda room: size)
    LLM(model(), device="cpu", cache_memory="4MiB")  # whatever the first one imports
    before = psutil.Process().memory_info().rss
    llm = LLM(model(), device="cpu")
    prompt = token_ids(200)
    replies = [llm.generate([prompt], SamplingParams(temperature=0))[0] for _ in range(2)]
    assert replies[1].cached_tokens and replies[0].token_ids == replies[1].token_ids
    assert llm._engine.worker.info.capacity.layout.budget_bytes == size
    assert psutil.Process().memory_info().rss - before < size / 4


def test_sizes():
    assert list(map(parse_size, ["2GiB", "2GB", "1.5 mib", "4096", 7])) == [2 << 30, 2 * 10**9, 3 << 19, 4096, 7]


@pytest.mark.parametrize(
    ("absent", "code"),
    [
        ("torch", "import warmstate.runtime.replay.simulation"),
        (
            "ray fastapi pydantic llguidance gguf cachetools",
            "import warmstate; warmstate.LLM(sys.argv[1], cache_memory='4MiB').generate('a')",
        ),
    ],
)
def test_the_engine_runs_without_what_it_does_not_need(model, absent, code):
    block = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    result = subprocess.run([sys.executable, "-c", f"{block}; {code}", model()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
