"""GGUF files: their layouts, their tokenizers, and what can be wrong with them."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants
from safetensors.torch import load_file
from typer.testing import CliRunner

from support.gguf_files import write_file, write_gguf
from support.matrices import stored_bytes
from support.models import completion_error, token_ids, zero_tail
from warmstate import LLM, SamplingParams, StartupError
from warmstate.api.cli import app
from warmstate.api.cli.doctor import read_shape
from warmstate.kernels.formats import Format
from warmstate.runtime.models.families import GGUF_ARCHITECTURES
from warmstate.runtime.models.opening import on_this_host, open_model
from warmstate.runtime.text.tokenizer import Tokenizer
from warmstate.runtime.weights.gguf.file import GgufFile, read_gguf, read_head
from warmstate.runtime.weights.gguf.names import locate_tensors
from warmstate.runtime.weights.gguf.source import GgufSource
from warmstate.runtime.weights.gguf.tokenizer import build_tokenizer
from warmstate.runtime.weights.hub import choose_quantization, quantizations

GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
EXACT = 2e-4


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf"), metadata={"general.sampling.top_p": 0.95})


def load(model, **options):
    return LLM(model, device="cpu", dtype="float32", cache_memory="4MiB", max_model_len=256, **options)


def source_of(file):
    return GgufSource(file, locate_tensors(file, GGUF_ARCHITECTURES))


def complaint(model):
    with pytest.raises(StartupError) as error:
        load(model)
    [line] = str(error.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("architecture", "kind", "joined"),
    [
        ("qwen35", Type.Q4_0, True),
        ("qwen35", Type.Q8_0, False),
        ("qwen35", Type.Q4_1, True),
        ("qwen35moe", Type.Q4_0, False),
        ("qwen35moe", Type.MXFP4, False),
        ("qwen35moe", Type.BF16, True),
        ("qwen3next", Type.Q8_0, False),
        ("qwen3", Type.F16, False),
        ("llama", Type.Q4_0, True),
    ],
)
def test_a_file_matches_transformers_on_its_widened_weights_cold_and_warm(tmp_path, architecture, kind, joined):
    llm, prompt = load(write_gguf(tmp_path, architecture, kind, joined)), token_ids(40)
    [cold] = llm.generate([prompt], GREEDY)
    [warm] = llm.generate([prompt + cold.token_ids + token_ids(9)], GREEDY)
    assert warm.cached_tokens >= 32
    assert completion_error(tmp_path, cold) < EXACT and completion_error(tmp_path, warm) < EXACT


def test_the_draft_head_has_the_names_and_values_of_a_safetensors_one(tmp_path):
    source = source_of(read_gguf(write_gguf(tmp_path, draft_head=True)))
    wanted = {name: tensor for name, tensor in load_file(tmp_path / "model.safetensors").items() if "mtp" in name}
    assert {name for name in source.inventory() if name.startswith("mtp.")} == wanted.keys()
    for name, tensor in wanted.items():
        torch.testing.assert_close(source.tensor(name, *tensor.shape), tensor)


def test_one_of_ollamas_blobs_serves_its_text_model(tmp_path):
    """It has KV heads by layer, `ssm_dt` with no suffix, and a tower and a draft head under other names."""
    layers = {"qwen35.attention.recurrent_layers": None, "qwen35.attention.head_count_kv": [0, 2, 0, 2, 0]}
    reader = gguf.GGUFReader(write_gguf(tmp_path, joined=False, metadata=layers))
    keys = {name: field.contents() for name, field in reader.fields.items() if name.startswith(("qwen35", "tokenizer"))}
    tensors = {tensor.name.replace("ssm_dt.bias", "ssm_dt"): tensor.data for tensor in reader.tensors}
    tensors |= dict.fromkeys(["mtp.fc.weight", "v.blk.0.attn_q.weight"], np.ones((4, 4), np.float32))
    blob = write_file(tmp_path / "blob.gguf", "qwen35", keys, tensors, Type.Q8_0).rename(tmp_path / "sha256-0a1b")
    assert completion_error(tmp_path, load(blob).generate([token_ids(20)], GREEDY)[0]) < EXACT


def test_a_header_is_read_from_a_files_first_bytes_if_they_hold_it(file):
    whole = read_gguf(file, with_vocabulary=False)
    end = min(tensor.start for tensor in whole.tensors.values())
    assert read_head(file, file.read_bytes()[:end]) == whole
    assert [read_head(file, file.read_bytes()[:kept]) for kept in (8, 2000, end - 64)] == [None] * 3


def test_a_header_read_without_its_vocabulary_lacks_nothing_else(file):
    whole, quick = read_gguf(file), read_gguf(file, with_vocabulary=False)
    assert whole.metadata["tokenizer.ggml.tokens"]
    assert quick == replace(whole, metadata=whole.metadata | {"tokenizer.ggml.tokens": [], "tokenizer.ggml.merges": []})


def test_drafts_from_a_files_head_change_no_token(tmp_path):
    file, prompt = write_gguf(tmp_path, draft_head=True), token_ids(20)
    drafting, plain = load(file), load(file, speculative_config={"method": "none"})
    assert drafting._engine.worker.model.draft_head and not plain._engine.worker.model.draft_head
    assert drafting.generate([prompt], GREEDY)[0].token_ids == plain.generate([prompt], GREEDY)[0].token_ids


def test_blocks_are_served_as_they_are_stored(file):
    matrix = source_of(read_gguf(file)).matrix("model.layers.0.linear_attn.out_proj.weight", 96, 192)
    assert [part.format for part in matrix.parts] == [Format.Q8_0] and stored_bytes(matrix) == 96 * 6 * 34


def test_the_memory_estimate_follows_the_file(file):
    stored = sum(tensor.nbytes for tensor in read_gguf(file).tensors.values())
    assert open_model(str(file)).footprint.nbytes(4) == stored


def test_start_up_says_what_widening_costs(tmp_path, file):
    [warning] = load(write_gguf(tmp_path, kind=Type.MXFP4))._engine.worker.info.warnings
    assert "stored as MXFP4" in warning and "7.5 times" in warning
    assert not load(file)._engine.worker.info.warnings


def test_a_matrix_is_multiplied_by_a_scale_that_is_stored_with_it(tmp_path, file):
    stored, blocks = read_gguf(file), gguf.quantize(np.ones((1000, 96), np.float32), Type.Q4_0)
    tensors = {"token_embd.weight": blocks, "token_embd.scale": np.float32([3])}
    scaled = read_gguf(write_file(tmp_path / "scaled.gguf", "qwen35", {}, tensors, Type.Q4_0))
    source = source_of(replace(stored, tensors=scaled.tensors))
    assert source.matrix("model.embed_tokens.weight", 1000, 96).widened().unique().tolist() == [3]


def test_each_expert_is_multiplied_by_its_own_scale(tmp_path, file):
    tensors = {
        "blk.0.ffn_up_exps.weight": np.ones((2, 5, 32), np.float32),
        "blk.0.ffn_up_exps.scale": np.float32([3, 7]),
    }
    scaled = read_gguf(write_file(tmp_path / "scaled.gguf", "qwen35", {}, tensors))
    stored = read_gguf(file)
    source = source_of(replace(stored, tensors=stored.tensors | scaled.tensors))
    experts = source.matrix("model.layers.0.mlp.experts.up_proj", 2, 5, 32).widened()
    assert [expert.unique().tolist() for expert in experts] == [[3], [7]]


def test_a_scale_for_each_row_is_not_taken_for_the_matrixs(tmp_path, file):
    tensors = {"token_embd.weight": np.ones((1000, 96), np.float32), "token_embd.scale": np.ones(1000, np.float32)}
    scaled = read_gguf(write_file(tmp_path / "scaled.gguf", "qwen35", {}, tensors))
    with pytest.raises(StartupError, match=r"token_embd.scale has shape \[1000\]"):
        source_of(replace(read_gguf(file), tensors=scaled.tensors)).matrix("model.embed_tokens.weight", 1000, 96)


def test_the_tokenizer_template_and_defaults_come_from_the_file(file):
    spec, text = open_model(str(file)), "<|im_start|>the river, 12 naïve<think> of\n\n<|im_end|>"
    ours, original = Tokenizer(spec.folder), Tokenizer(file.parent)
    assert ours.encode(text, 99).ids == original.encode(text, 99).ids
    assert (ours.special_ids, ours.hf.chat_template) == (original.special_ids, original.hf.chat_template)
    assert (spec.eos_token_ids, spec.sampling_defaults) == ({0, 2}, {"top_p": 0.95})


def vocabulary(tokens, **keys):
    keys = {"tokens": tokens, "token_type": [1] * len(tokens)} | keys
    return GgufFile((None,), {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})


def test_qwen35_keeps_marks_in_their_words_and_composes_accents():
    def words(pre, text):
        tokenizer = build_tokenizer(vocabulary(["a"], model="gpt2", pre=pre, merges=[]))
        return len(tokenizer.pre_tokenizer.pre_tokenize_str(text)), tokenizer.normalizer.normalize_str("e\u0301")

    assert words("qwen35", "हिन्दी भाषा") == (2, "é")
    assert words("qwen2", "हिन्दी भाषा")[0] > 2


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("dbrx", "getHTTP|'s| |123|4|+/\n|/汉字abc"),
        ("pixtral", "get|HTTP|'s| |1|2|3|4|+/\n/|汉字abc"),
        ("kimi-k2", "get|HTTP's| |123|4|+/\n|/|汉字|abc"),
        ("bailingmoe2", "getHTTP|'s| |1|2|3|4|+/\n|/汉字abc"),
    ],
)
def test_a_pre_tokenizer_cuts_words_as_its_models_do(pre, words):
    text, cutter = words.replace("|", ""), build_tokenizer(vocabulary(["a"], model="gpt2", pre=pre, merges=[]))
    assert "|".join(text[start:end] for _, (start, end) in cutter.pre_tokenizer.pre_tokenize_str(text)) == words


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokens, scores = ["<unk>", "<s>", "<0x21>", "▁", "a", "b", "▁a", "ab"], [0, 0, 0, -9, -9, -9, -2, -1]
    types = [2, 3, 6, 1, 1, 1, 1, 1]
    tokenizer = build_tokenizer(vocabulary(tokens, model="llama", scores=scores, token_type=types, bos_token_id=1))
    encoding = tokenizer.encode("ab a!")
    assert encoding.tokens == ["<s>", "▁", "ab", "▁a", "<0x21>"] and tokenizer.decode(encoding.ids) == "ab a!"


def test_a_changed_small_file_is_written_again(file):
    config = open_model(str(file)).folder / "config.json"
    content = config.read_bytes()
    config.write_text("{")
    assert open_model(str(file)).folder == config.parent and config.read_bytes() == content


def test_a_cache_that_cannot_be_written_is_no_obstacle(file, assets):
    assets.write_text("a file, where the folder would be")
    assert (open_model(str(file)).folder / "tokenizer.json").exists()


def test_another_host_makes_its_own_small_files(file, assets, monkeypatch):
    monkeypatch.chdir(file.parent)
    spec = open_model(file.name)
    monkeypatch.chdir("/")
    shutil.rmtree(assets)
    assert on_this_host(spec) == spec and (spec.folder / "tokenizer.json").exists()


def test_the_disk_cache_serves_the_same_file_and_no_other_quantisation(tmp_path, file):
    prompt, other = token_ids(70), write_gguf(tmp_path / "other", kind=Type.Q4_0)
    moved = shutil.copy(file, tmp_path / "moved.gguf")
    replies = [
        load(model, disk_cache=tmp_path / "disk").generate([prompt], GREEDY)[0] for model in (file, moved, other)
    ]
    assert [reply.cached_tokens > 0 for reply in replies] == [False, True, False]


def test_doctor_and_replay_read_the_shape_of_a_file(file):
    assert read_shape(str(file)) == read_shape(str(file.parent))


def test_diff_takes_its_tokenizer_from_a_file(tmp_path, file):
    bodies = {tmp_path / "a.json": "the river", tmp_path / "b.json": "the garden"}
    for path, text in bodies.items():
        path.write_text(json.dumps({"messages": [{"role": "user", "content": text}]}))
    assert "garden" in CliRunner().invoke(app, ["diff", *map(str, bodies), "--model", str(file)]).output


def test_a_model_in_parts_loads_from_any_of_them_and_a_missing_one_is_named(tmp_path):
    write_gguf(tmp_path, parts=3)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert completion_error(tmp_path, load(second).generate([token_ids(20)], GREEDY)[0]) < EXACT
    third.unlink()
    assert complaint(first) == f"the part {third} is missing"
    assert "is one of 3 parts" in complaint(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("kept", [4, 30, 2000, 100_000, -64])
def test_a_truncated_file_is_named(tmp_path, file, kept):
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:kept])
    assert "cut.gguf is truncated or damaged" in complaint(tmp_path / "cut.gguf")


@pytest.mark.parametrize("count", [200, 100_000])
def test_a_part_that_ends_in_zeros_is_named(tmp_path, count):
    first = write_gguf(tmp_path, parts=2)
    assert f"{zero_tail(first, count)} ends in zeros" in complaint(first)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html>", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_of_something_else_is_named(tmp_path, content):
    (tmp_path / "model.gguf").write_bytes(content)
    assert "is not a GGUF file" in complaint(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("architecture", "keys", "named"),
    [
        ("clip", {}, "is an mmproj file"),
        ("gemma3", {}, "unknown GGUF architecture 'gemma3'"),
        ("llama", {"general.type": "adapter"}, "of the type 'adapter'"),
        ("qwen35", {"prism.hadamard.version": 1}, "Hadamard"),
        ("qwen35", {}, "lacks the tensor token_embd.weight"),
    ],
)
def test_a_file_that_we_cannot_run_is_refused_by_name(tmp_path, architecture, keys, named):
    assert named in complaint(write_file(tmp_path / "model.gguf", architecture, keys))


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"tokenizer.ggml.pre": "falcon"}, "unknown pre-tokenizer 'falcon'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "is not valid"),
        ({"general.sampling.top_p": 7.0}, "model.gguf, top_p must be between 0 and 1"),
        ({"tokenizer.ggml.eos_token_id": 1000}, "model.gguf, eos_token_id 1000 is outside"),
        ({"qwen35.ssm.state_size": None}, "lacks the key qwen35.ssm.state_size"),
        ({"general.architecture": "llama", "llama.expert_count": 8}, "a llama model with experts"),
        ({"qwen35.attention.causal": False}, "is_causal=False"),
        ({"qwen35.ssm.state_size": 32}, "but the metadata implies"),
        ({"qwen35.ssm.group_count": 4}, "sharing 6 value heads among 4 groups"),
        ({"qwen35.feed_forward_length": 128}, "but the metadata implies [128, 96]"),
    ],
)
def test_metadata_that_does_not_fit_is_named(tmp_path, metadata, named):
    assert named in complaint(write_gguf(tmp_path, metadata=metadata))


def test_a_folder_of_files_serves_its_only_one_or_lists_them(tmp_path, file):
    first = shutil.copy(file, tmp_path / "tiny-Q8_0.gguf")
    (tmp_path / "mmproj-F16.gguf").touch()
    assert open_model(str(tmp_path)).gguf_parts == (first,)
    second = shutil.copy(file, tmp_path / "tiny-Q4_0.gguf")
    assert complaint(tmp_path).endswith(f"as in {tmp_path}:Q4_0. It has Q4_0, Q8_0")
    assert open_model(f"{tmp_path}:q4_0").gguf_parts == (second,)


def test_quantisations_are_named_as_repositories_name_them():
    parts = [f"BF16/Qwen3.5-27B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
    files = [f"Qwen3.5-27B-{kind}.gguf" for kind in ("Q4_K_M", "Q4_K", "UD-Q4_K_XL", "IQ4_XS")]
    files += [*parts, "a.q8_0.gguf", "b.q8_0.gguf", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "README.md"]
    named = {"BF16", "Q4_K_M", "Q4_K", "UD-Q4_K_XL", "IQ4_XS", "a.q8_0.gguf", "b.q8_0.gguf"}
    assert quantizations(files).keys() == named
    chosen = [choose_quantization("repo", files, wanted) for wanted in ("bf16", "Q4_K", "Q4_K_XL", "b.q8_0.gguf")]
    assert chosen == [parts, [files[1]], [files[2]], ["b.q8_0.gguf"]]
