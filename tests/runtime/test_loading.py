"""Checkpoints as training tools export them, and configs that must be refused."""

import codecs
import json
import shutil
import subprocess
import sys

import pytest
import torch

from support.models import YARN_ROPE, completion_error, edit_config, edit_tensors, oracle, rename, token_ids
from warmstate import LLM, SamplingParams, StartupError
from warmstate.runtime.models.configs import read_spec
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.models.overrides import override_generation
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.shapes import CONFIGS, SHAPES
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.text.tokenizer import Tokenizer
from warmstate.runtime.weights import shards

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EXACT = 2e-4


@pytest.fixture
def copy(model, tmp_path):
    return lambda name="dense": shutil.copytree(model(name), tmp_path / "model")


def load(folder):
    return LLM(folder, device="cpu", dtype="float32", cache_memory="4MiB", max_model_len=256)


def error_against(llm, folder):
    [reply] = llm.generate([token_ids(20)], SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True))
    return completion_error(folder, reply)


def is_tied(llm):
    decoder = llm._engine.worker.model
    return decoder.head is decoder.embedding


def test_a_stored_head_that_differs_is_used_though_the_config_says_tied(copy):
    folder = edit_tensors(copy(), lambda t: t | {HEAD: t[EMBEDDING].flip(0)})
    llm = load(folder)
    assert not is_tied(llm) and error_against(llm, folder) < EXACT


@pytest.mark.parametrize(("head", "extra"), [(lambda table: table, 0), (lambda table: table.flip(0), 1000 * 96)])
def test_the_memory_estimate_counts_a_stored_head_only_if_it_differs(model, copy, head, extra):
    folder = edit_tensors(copy(), lambda t: t | {HEAD: head(t[EMBEDDING])})
    assert open_model(str(folder)).footprint.wide_weights - open_model(str(model())).footprint.wide_weights == extra


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda t: t | {HEAD: t[EMBEDDING]}, id="an equal head"),
        pytest.param(lambda t: rename(t, (EMBEDDING, HEAD)), id="only a head"),
        pytest.param(lambda t: rename(t, ("model.", "model." + "language_model." * 3)), id="a repeated prefix"),
        pytest.param(lambda t: t | {"model.mtp.fc.weight": torch.ones(3)}, id="a draft head under model"),
    ],
)
def test_other_layouts_of_a_tied_model_give_the_same_model(model, copy, change):
    llm = load(edit_tensors(copy(), change))
    assert is_tied(llm) and error_against(llm, model()) < EXACT


@pytest.mark.parametrize("name", ["granite_moe", "nemotron_latent", "lfm2_moe", "olmo", "qwen3_moe", "kimi", "ling"])
def test_a_model_loads_as_transformers_saves_it(model, copy, name):
    folder = copy(name)
    oracle(model(name)).save_pretrained(folder)
    assert error_against(load(folder), model(name)) < EXACT


@pytest.mark.parametrize(("name", "changes"), [("next", {"mlp_only_layers": [1]}), ("lfm2", {"tie_embedding": False})])
def test_a_config_key_that_changes_the_tensors_is_read(copy, name, changes):
    with pytest.raises(StartupError, match="lacks the tensor"):
        load(edit_config(copy(name), **changes))


def test_large_tensors_are_mapped_and_give_the_same_model(model, monkeypatch):
    monkeypatch.setattr("warmstate.runtime.weights.safetensors.MIN_MAPPED_BYTES", 1)
    assert error_against(load(model("published")), model()) < EXACT


def test_each_header_is_parsed_once_for_its_sizes_and_once_to_load(model, monkeypatch):
    folder, opened, safe_open = model("moe_published"), [], shards.safe_open
    monkeypatch.setattr(shards, "safe_open", lambda path, *rest: opened.append(path.name) or safe_open(path, *rest))
    load(folder)
    assert opened == 2 * shards.shard_names(folder)


def test_yarn_raises_the_length_limit(copy):
    folder = edit_config(copy("qwen3"), rope_parameters=YARN_ROPE | {"original_max_position_embeddings": 32768})
    assert open_model(str(folder)).max_positions == 4 * 32768


def test_olmo_with_null_rope_parameters_has_no_rope(model, copy):
    folder = edit_config(copy("olmo"), rope_parameters=None)
    assert error_against(load(folder), model("olmo")) < EXACT
    assert [open_model(str(f)).state_marks(EngineConfig()) for f in (folder, model("olmo"))] == [["null rope"], []]


def test_a_theta_beside_null_rope_parameters_still_counts(model, copy):
    assert error_against(load(edit_config(copy("olmo_rope"), rope_parameters=None)), model("olmo_rope")) < EXACT


def test_an_invalid_default_may_be_replaced(copy):
    folder = copy()
    (folder / "generation_config.json").write_text(json.dumps({"top_p": 7, "top_k": 3}))
    spec = open_model(str(folder), unused_defaults=["top_p"])
    assert override_generation(spec, {"top_p": 0.7}).sampling_defaults == {"top_p": 0.7, "top_k": 3}
    with pytest.raises(StartupError, match="--override-generation-config, top_p must be between 0 and 1"):
        override_generation(spec, {"top_p": 7})


def test_byte_order_marks_are_ignored(model, copy):
    folder = copy("published")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert open_model(str(folder)).sampling_defaults == {"top_k": 7}
    assert Tokenizer(folder).hf.chat_template == Tokenizer(model("published")).hf.chat_template
    assert error_against(load(folder), model()) < EXACT


@pytest.mark.parametrize(
    "export",
    [
        lambda f: edit_tensors(f, lambda t: rename(t, ("model.", "language_model.model."))),
        lambda f: edit_config(f, quantization={"group_size": 64, "bits": 4}),
    ],
)
def test_mlx_files_are_refused_by_that_name(copy, export):
    with pytest.raises(StartupError, match="MLX"):
        load(export(copy()))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("dense", {"model_type": "jamba"}, "jamba"),
        ("dense", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("dense", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ("dense", {"num_attention_heads": 3}, "3 attention heads"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_attention"),
        ("qwen3_moe", {"use_sliding_window": True}, "sliding_window"),
        ("granite", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granite", {"layer_types": ["mamba"] * 5}, "no attention layer"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron", {"n_group": 2}, "topk_group"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalForMaskedLM"]}, "Lfm2BidirectionalForMaskedLM"),
        ("published", {"architectures": ["Qwen3_5ForSequenceClassification"]}, "ForSequenceClassification"),
        ("qwen3", {"is_causal": False}, "is_causal=False"),
        ("llama", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("olmo", {"attention_bias": True}, "attention_bias"),
        ("lfm3", {"sliding_window": None}, "sliding_window=None"),
        ("falcon", {"ssm_multipliers": [0.0, 1.0, 1.0, 1.0, 1.0]}, "ssm_multipliers"),
        ("falcon", {"attn_layer_indices": [0]}, "attn_layer_indices"),
        ("falcon", {"mamba_use_mlp": False}, "mamba_use_mlp"),
        *[("lfm3", {key: True}, key) for key in ("conv_bias", "attention_bias")],
        *[("falcon", {key: True}, key) for key in ("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias")],
    ],
)
def test_an_unknown_family_or_variant_is_named_beside_what_is_served(copy, name, changes, named):
    with pytest.raises(StartupError, match=f"{named}.*supported: .*granitemoehybrid, .*qwen3_next") as error:
        open_model(str(edit_config(copy(name), **changes)))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_named_shape_is_what_its_config_gives_through_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert read_spec(tmp_path / "config.json", name).dims == SHAPES[name]


def test_families_and_their_specs_import_without_torch():
    code = "import sys; sys.modules['torch'] = None; import warmstate.runtime.models.shapes"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_qwen_slot_is_laid_out_as_in_disk_format_1(model):
    """Every layer's ssm state in float32, and then every layer's conv window."""
    memory = LLM(model(), device="cpu", cache_memory="4MiB")._engine.worker.memory
    ssm, conv, kv = (memory.tensors[name] for name in ("ssm", "conv", "kv"))
    assert (ssm.dtype, ssm[:, 0].shape, ssm[:, 0].is_contiguous()) == (torch.float32, (3, 4, 16, 32), True)
    assert (conv.dtype, conv[:, 0].shape, conv[:, 0].is_contiguous()) == (torch.bfloat16, (3, 3, 192), True)
    assert (kv[:, 0].shape, kv[:, 0].is_contiguous()) == ((2, 2, 2, 16, 16), True)
    assert ssm.data_ptr() == kv.data_ptr() == memory.bytes.data_ptr() == conv.data_ptr() - ssm[:, 0].nbytes


def test_shards_divide_the_cache_fields():
    dims = SHAPES["qwen3.5-0.8b"].sliced(Shard(1, 4))
    assert [field.shape for field in dims.cache_fields("slot")] == [(4, 128, 128), (3, 1536)]
    assert [field.shape for field in dims.cache_fields("token")] == [(2, 1, 256)]
