"""Checkpoints as the format allows them, and as other tools leave them."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.models import completion_error, token_ids
from warmstate import LLM, SamplingParams, StartupError


def error_against(folder, original):
    llm = LLM(folder, device="cpu", dtype="float32", cache_memory="4MiB")
    [reply] = llm.generate([token_ids(20)], SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True))
    return completion_error(original, reply)


def test_a_single_file_wins_over_a_stale_index(model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    assert error_against(folder, model()) < 2e-4


def test_a_header_may_leave_the_tensors_unaligned(model, tmp_path):
    path = shutil.copytree(model(), tmp_path / "model") / "model.safetensors"
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :])
    assert error_against(path.parent, model()) < 2e-4


def test_a_tensor_in_two_shards_is_refused(model, tmp_path):
    folder = shutil.copytree(model("published"), tmp_path / "model")
    first, second = (folder / f"part-{i}.safetensors" for i in range(2))
    save_file(load_file(first) | load_file(second), folder / "both")
    (folder / "both").replace(second)
    with pytest.raises(StartupError, match=r"is in both .*part-0.safetensors and part-1.safetensors"):
        LLM(folder, cache_memory="4MiB")


def test_weights_in_another_format_are_refused(model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="only safetensors and GGUF are read"):
        LLM(folder, cache_memory="4MiB")
