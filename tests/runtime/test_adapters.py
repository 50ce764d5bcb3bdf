"""LoRA adapters in the engine: right for every family and format, kept apart in batches and caches, or refused."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType
from huggingface_hub import constants
from safetensors.torch import load_file

from support.adapters import EXPERTS, Saved, copy_adapter, write_adapter
from support.drafts import force_drafts
from support.gguf_files import write_gguf
from support.images import asking, noise
from support.matrices import STORED
from support.models import edit_tensors, oracle, rename, token_ids
from support.shards import SplitLLM
from warmstate import LLM, LoRARequest, RequestError, SamplingParams, StartupError
from warmstate.kernels.checks.inputs import Inputs
from warmstate.kernels.checks.selfcheck import difference
from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import Activation
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.adapters.opening import open_adapter, with_adapters
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.protocol.adapters import read_modules
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.worker import startup
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sizing.fitting import fit_config

SMALL = {"device": "cpu", "cache_memory": "8MiB", "max_model_len": 256, "max_num_seqs": 4, "threads": 1}
SMALL |= {"speculative_config": {"method": "none"}}
EXACT = SMALL | {"dtype": "float32", "enable_lora": True}
GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
SCORED = replace(GREEDY, prompt_logprobs=0)
TOLERANCE = 2e-4
LAYER = "base_model.model.model.layers"
MAMBA = ["in_proj", "q_proj", "k_proj", "v_proj", "o_proj"]  # PEFT refuses Mamba's out_proj
CONFIGS = {
    "moe": {"target_parameters": [*EXPERTS, "mlp.gate.weight"], "rank_pattern": {"down_proj": 3, "gate.weight": 2}},
    "granite_moe": {"target_modules": [*MAMBA, "input_linear", "output_linear"], "target_parameters": EXPERTS},
    "nemotron_latent": {
        "target_modules": [*MAMBA, "fc1_latent_proj", "fc2_latent_proj", "shared_experts.up_proj"],
        "target_parameters": ["experts.up_proj", "experts.down_proj"],
    },
    "lfm3": {"target_modules": ["in_proj", "q_proj", "k_proj", "v_proj", "g_proj", "o_proj", "w1", "w2"]},
    "falcon": {"target_modules": [*MAMBA, "gate_proj", "up_proj", "down_proj"]},
    "lfm2_moe": {"target_modules": ["in_proj", "q_proj", "w1", "w2", "w3"], "target_parameters": EXPERTS[:1]},
}


@pytest.fixture(scope="module", autouse=True)
def no_self_check():
    """tests/kernels compares the kernels with the reference, with deltas too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "check_and_repair", lambda *_: [])
        yield


@pytest.fixture
def no_repeated_self_check():
    """Replaces conftest's, which would bring the check back."""


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """Gives an adapter for all that PEFT can adapt in a tiny model."""

    @functools.cache
    def write(name="dense", seed=0):
        return write_adapter(tmp_path_factory.mktemp(f"{name}_adapter"), model(name), seed, **CONFIGS.get(name, {}))

    return write


@pytest.fixture(scope="module")
def engine(model):
    return functools.cache(lambda name="dense": LLM(model(name), **EXACT))


@pytest.fixture(scope="module")
def spec(model):
    return open_model(str(model()))


def error_of(llm, adapter, folder=None):
    """Also makes sure that the base is far from the adapter, so that a small error means something."""
    prompts, request = [token_ids(19)] * 2, LoRARequest("a", 1, folder or adapter.folder)
    adapted, base = llm.generate(prompts, SCORED, lora_request=[request, None])
    assert adapter.error(base) > 100 * TOLERANCE
    return adapter.error(adapted)


def bits(completions):
    return [(completion.token_ids, completion.logprobs) for completion in completions]


@pytest.mark.parametrize(
    "name", ["dense", "next", "llama", "qwen3_moe", "olmo", "lfm2", "qwen4", "qwen4_exp", "kimi", "ling", *CONFIGS]
)
def test_every_family_matches_pefts_merged_model(engine, saved, name):
    assert error_of(engine(name), saved(name)) < TOLERANCE


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "r": 5, "lora_alpha": 3},
        {"rank_pattern": {"in_proj_z": 7, r"layers\.1\..*_proj": 2}, "alpha_pattern": {"up_proj": 1, "^model.*_a": 9}},
        {"target_modules": ["in_proj_a", "up_proj", "v_proj"], "layers_to_transform": [0, 1]},
        {"target_modules": r".*\.[13]\.self_attn\.[qo]_proj", "exclude_modules": ["3.self_attn.o_proj"]},
    ],
    ids=["rslora", "patterns", "some layers", "regex"],
)
def test_scales_ranks_and_targets_follow_the_config(model, engine, tmp_path, config):
    assert error_of(engine(), write_adapter(tmp_path, model(), **config)) < TOLERANCE


def test_the_head_is_adapted_and_its_saved_copy_must_be_the_bases(model, engine, tmp_path):
    adapter = write_adapter(tmp_path / "a", model("mtp"), target_modules=["lm_head", "q_proj"])
    assert error_of(engine("mtp"), adapter) < TOLERANCE
    key = "base_model.model.lm_head.base_layer.weight"
    trained = copy_adapter(adapter.folder, tmp_path / "b", lambda tensors: tensors | {key: 1.1 * tensors[key]})
    with pytest.raises(RequestError, match=f"{key} replaces the base's"):
        error_of(engine("mtp"), adapter, trained)


def test_an_adapter_that_reaches_the_tower_serves_text_and_takes_images_only_if_it_left_that_alone(
    model, engine, tmp_path
):
    from transformers import AutoModelForImageTextToText

    whole = AutoModelForImageTextToText.from_pretrained(model("vision"), dtype=torch.float32)
    adapter, llm, chat = write_adapter(tmp_path / "a", whole), engine("vision"), asking(noise(0, 64, 64))
    assert error_of(llm, adapter) < TOLERANCE
    with pytest.raises(RequestError, match=r"'a' takes no images: .*visual.blocks.0.attn.proj.lora_B.weight"):
        llm.chat(chat, GREEDY, lora_request=adapter.request)

    def untrained(tensors):
        return tensors | {name: 0 * tensors[name] for name in tensors if "visual" in name and "lora_B" in name}

    request = LoRARequest("b", 2, copy_adapter(adapter.folder, tmp_path / "b", untrained))
    adapter.merged.model.visual = whole.model.visual
    adapter.merged.save_pretrained(merged := shutil.copytree(model("vision"), tmp_path / "merged"))
    replies = *llm.chat([chat, chat], GREEDY, lora_request=[request, None]), *LLM(merged, **EXACT).chat(chat, GREEDY)
    adapted, base, wanted = (reply.cumulative_logprob for reply in replies)
    assert abs(adapted - wanted) < TOLERANCE < abs(base - wanted) / 100


def nested(tensors):
    return rename(tensors, ("model.layers", "model.language_model.layers"))


def as_tinker(tensors):
    """Each part gets other factors with the same product."""
    for name in [name for name in tensors if "in_proj_qkv.lora_A" in name]:
        a, b = tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))
        keys = (len(b) - tensors[name.replace("qkv.lora_A", "z.lora_B")].shape[0]) // 2
        for shift, (part, rows) in enumerate(zip("qkv", b.tensor_split([keys, 2 * keys]), strict=True)):
            own = name.replace("in_proj_qkv", f"in_proj_{part}")
            tensors |= {own: a.roll(shift, 0), own.replace("lora_A", "lora_B"): rows.roll(shift, 1)}
    return tensors


def by_expert(tensors):
    """As PEFT saved experts while each was a module."""
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        a, b = tensors.pop(name).unflatten(0, (6, -1)), tensors.pop(name.replace("lora_A", "lora_B"))
        parts = ["gate_proj", "up_proj"] if "base_layer" in name else ["down_proj"]
        for expert in range(6):
            for part, rows in zip(parts, b[:, expert::6].chunk(len(parts)), strict=True):
                at = f"{name.partition('.experts.')[0]}.experts.{expert}.{part}"
                tensors |= {f"{at}.lora_A.weight": a[expert], f"{at}.lora_B.weight": rows}
    return tensors


def as_unsloth(tensors):
    fused = [name for name in tensors if ".experts." in name and "lora_B" in name]
    return tensors | {name: tensors[name].unflatten(1, (-1, 6)).transpose(1, 2).flatten(1) for name in fused}


@pytest.mark.parametrize(
    ("name", "change", "config"),
    [
        ("dense", as_tinker, {"target_modules": "all-linear"}),
        ("moe", by_expert, {"target_parameters": ["mlp.gate.weight"]}),
        ("moe", as_unsloth, {"lora_B_layout": "grouped_by_expert"}),
    ],
)
def test_other_tools_layouts_give_the_same_model(engine, saved, tmp_path, name, change, config):
    folder = copy_adapter(saved(name).folder, tmp_path, change, **config)
    assert error_of(engine(name), saved(name), folder) < TOLERANCE


@pytest.mark.parametrize("activation", Activation)
def test_a_delta_goes_in_before_the_activation_of_a_weight_in_several_formats(activation):
    matrix, results = Matrix.join([STORED["Q4_0"](37, 256), STORED["Q8_0"](53, 256)]), []
    for kernels in CpuKernels(torch.float32, 1), Kernels(torch.device("cpu"), torch.float32):
        inputs = Inputs(kernels)
        results.append([kernels.matmul(inputs.columns(256), inputs.adapted(kernels.pack(matrix, activation)))])
    assert difference(*results) < 1e-4


def test_the_reference_back_end_adds_the_same_deltas(model, saved, monkeypatch):
    monkeypatch.setattr(startup, "choose_kernels", lambda device, dtype, *_: (Kernels(device, dtype), None))
    assert error_of(LLM(model("moe"), **EXACT), saved("moe")) < TOLERANCE


def test_mambas_gates_get_their_delta_where_int4_packs_them_apart(model, saved, monkeypatch):
    monkeypatch.setattr(startup, "choose_kernels", lambda device, dtype, *_: (Kernels(device, dtype, "int4"), None))
    monkeypatch.setattr(Kernels, "_int4_group", lambda *_: 0)  # the layout, without the rounding
    llm = LLM(model("granite_moe"), **EXACT)
    assert llm._engine.worker.model.blocks[0].mixer.gates_proj and error_of(llm, saved("granite_moe")) < TOLERANCE


@pytest.mark.parametrize("name", ["moe", "nemotron_latent", "ling"])
def test_shards_take_their_own_parts(model, saved, name):
    llm = SplitLLM(model(name), 2, lora_modules={"a": saved(name).folder}, enforce_eager=True)
    assert saved(name).error(llm.generate([token_ids(19)], SCORED, lora_request="a")[0]) < TOLERANCE


def test_an_adapter_on_kv_b_proj_alone_reaches_both_its_halves(model, engine, tmp_path):
    assert error_of(engine("ling"), write_adapter(tmp_path, model("ling"), target_modules=["kv_b_proj"])) < TOLERANCE


def test_a_gguf_base_with_moved_heads_takes_the_adapter_of_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    file = write_gguf(tmp_path, "qwen35", GGMLQuantizationType.Q8_0)
    assert error_of(LLM(file, **EXACT), write_adapter(tmp_path / "adapter", tmp_path)) < TOLERANCE


@pytest.mark.parametrize(("name", "options"), [("mtp", {}), ("mtp_moe", {"quantization": "int4"})])
def test_a_reply_has_the_same_bits_alone_and_among_other_adapters_and_drafts(model, tmp_path, name, options):
    experts = {"target_parameters": EXPERTS} if "moe" in name else {}
    one = write_adapter(tmp_path / "one", model(name), 1, **experts).request
    other = write_adapter(tmp_path / "other", model(name), 2, r=9, target_modules=["up_proj", "lm_head"]).request
    requests, prompts = [one, None, other, one], [token_ids(length) for length in (40, 21, 3, 1)]
    params = replace(GREEDY, max_tokens=12, logprobs=2)
    lone = LLM(model(name), **SMALL | options, enable_lora=True, enforce_eager=True, enable_prefix_caching=False)
    alone = [
        lone.generate([prompt], params, lora_request=own)[0] for prompt, own in zip(prompts, requests, strict=True)
    ]
    busy = (
        SMALL
        | options
        | {"threads": 2, "max_num_batched_tokens": 13, "speculative_config": {"num_speculative_tokens": 2}}
    )
    llm = force_drafts(LLM(model(name), **busy, enable_lora=True))
    assert bits(llm.generate(prompts, params, lora_request=requests)) == bits(alone)
    assert llm.cache_stats()["drafts"]["proposed"] and not llm._engine.worker.info.warnings
    plain = LLM(model(name), **SMALL | options, enforce_eager=True).generate(prompts, params)
    assert [a == b for a, b in zip(bits(plain), bits(alone), strict=True)] == [False, True, False, False]


def test_prefixes_are_named_by_an_adapters_content_in_memory_and_on_disk(model, saved, tmp_path):
    prompt, path = token_ids(200), tmp_path / "adapter"
    options = EXACT | {"disk_cache": tmp_path / "disk", "enforce_eager": True}

    def run(llm, adapter, folder):
        request = LoRARequest("same name", 1, copy_adapter(adapter.folder, folder)) if adapter else None
        [reply] = llm.generate([prompt], GREEDY, lora_request=request)
        assert (adapter or Saved(None, oracle(model()))).error(reply) < TOLERANCE
        return reply.cached_tokens

    first, second = saved(), saved(seed=1)
    with LLM(model(), **options) as llm:
        assert [run(llm, adapter, path) for adapter in (None, first, second)] == [0, 0, 0]
        assert run(llm, first, tmp_path / "elsewhere") == 192
        rescaled = copy_adapter(first.folder, path, lora_alpha=7)
        assert llm.generate([prompt], GREEDY, lora_request=LoRARequest("a", 1, rescaled))[0].cached_tokens == 0
    assert run(LLM(model(), **options), second, path) == 192
    assert LLM(model(), **options | {"enable_lora": False}).generate([prompt], GREEDY)[0].cached_tokens == 192


def test_an_adapter_is_served_on_the_base_that_it_names_or_that_lies_beside_it(model, saved, tmp_path):
    both = copy_adapter(saved().folder, shutil.copytree(model(), tmp_path / "both"), base_model_name_or_path="/gone")
    for folder in saved().folder, both:
        llm = LLM(folder, **SMALL, dtype="float32", enforce_eager=True)
        assert saved().error(llm.generate([token_ids(9)], SCORED)[0]) < TOLERANCE
    with pytest.raises(StartupError, match=r"its base cannot be opened \(/gone is not a folder"):
        LLM(copy_adapter(both, tmp_path / "alone"))


def test_adapters_make_room_for_others_and_outlast_their_folders(model, saved, tmp_path):
    llm = LLM(model(), **EXACT, max_loras=1, enforce_eager=True)
    held = llm._engine.worker.model.blocks[0].mixer.in_proj.deltas.factors
    for step in range(6):
        adapter = saved(seed=step % 2)
        folder = copy_adapter(adapter.folder, tmp_path / str(step))
        assert error_of(llm, adapter, folder) < TOLERANCE
        shutil.rmtree(folder)
    with pytest.raises(RequestError, match="is not a folder"):  # which must not cost the other its place
        error_of(llm, adapter, tmp_path / "mistyped")
    assert error_of(llm, adapter, folder) < TOLERANCE and len(held) == 1


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_graphs_that_leave_out_the_deltas_are_dropped(model, engine, saved, monkeypatch, name):
    worker = engine(name)._engine.worker
    assert worker.info.warnings == [] and worker._runner.has_graph(1, 1)
    monkeypatch.setattr(
        Runner, "_with_and_without_adapters", lambda runner, prepare: runner._model.selection.set(()) or prepare()
    )
    llm = LLM(model(name), **EXACT)
    assert llm._engine.worker.info.warnings[0].startswith("GRAPH CHECK FAILED: a graph differs from an eager run")
    assert error_of(llm, saved(name)) < TOLERANCE


def test_a_worker_refuses_other_content_and_a_running_reply_keeps_an_unloaded_adapter(model, saved, spec):
    llm = LLM(model(), **EXACT, lora_modules={"a": saved().folder}, enforce_eager=True)
    bank, step = llm._engine.worker.adapters, llm._engine.step
    first, second = (open_adapter("a", str(saved(seed=seed).folder), spec) for seed in (0, 1))
    with pytest.raises(StartupError, match="is not what was checked"):
        bank.load(replace(first, weights=second.weights))

    def step_and_swap():
        outputs = step()
        bank.unload(first.adapter.digest)
        bank.load(second)
        return outputs

    llm._engine.step = step_and_swap
    assert saved().error(llm.generate([token_ids(9)], GREEDY, lora_request="a")[0]) < TOLERANCE
    [late] = llm.generate([token_ids(9)], GREEDY, lora_request="a")
    assert (late.token_ids, late.error) == ([], "the request's adapter has been unloaded")


def without(*parts):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not any(p in name for p in parts)}


def adding(module, value=1.0, a=(4, 96), b=(96, 4)):
    factors = {"A": torch.ones(a), "B": torch.full(b, value)}
    return lambda tensors: tensors | {f"{module}.lora_{letter}.weight": each for letter, each in factors.items()}


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        (without("0.mlp.up_proj.lora_B"), {}, f"lacks the tensor {LAYER}.0.mlp.up_proj.lora_B.weight"),
        (without("2.mlp.up_proj"), {}, "lacks the tensors for model.layers.2.mlp.up_proj"),
        (without("2.mlp.up_proj"), {"target_modules": "all-linear"}, "lacks the tensors for model.layers.2.mlp.up"),
        (without("in_proj_z"), {}, "lacks the tensors for model.layers.0.linear_attn.in_proj_z"),
        (lambda t: without("2.linear_attn.in_proj_k")(as_tinker(t)), {"target_modules": "all-linear"}, "in_proj_k"),
        (without("lora"), {}, "no LoRA tensors"),
        (adding(f"{LAYER}.9.mlp.up_proj"), {}, f"{LAYER}.9.mlp.up_proj.lora_A.weight is no LoRA factor"),
        (adding("base_model.model.mtp.fc"), {}, "mtp.fc.lora_A.weight is no LoRA factor"),
        (adding(f"{LAYER}.0.mlp.experts.0.up_proj"), {}, "experts.0.up_proj.lora_A.weight is no LoRA factor"),
        (adding(f"{LAYER}.0.mlp.up_proj", a=(4, 97)), {}, r"up_proj.lora_A.weight has shape \[4, 97\]"),
        (adding(f"{LAYER}.0.mlp.up_proj", torch.nan), {}, "up_proj.lora_B.weight has values that are not finite"),
        (adding("base_model.model.model.visual.merger.linear_fc1"), {}, "visual.merger.linear_fc1.*no vision tower"),
        (lambda t: t | {f"{LAYER}.0.input_layernorm.weight": torch.ones(96)}, {}, "input_layernorm.weight is no"),
        (lambda t: t | {"model.embed_tokens.lora_embedding_A": torch.ones(4, 1000)}, {}, "lora_embedding_A is no"),
        (lambda t: t | nested(t), {}, "twice"),
        (lambda t: t | as_tinker(dict(t)), {}, "in_proj_qkv.weight twice"),
        (lambda t: {name: t[name].to(torch.int8) for name in t}, {}, "stored as torch.int8"),
        (dict, {"lora_alpha": 10**400}, "numbers below"),
        (dict, {"alpha_pattern": {"(?i)q_proj": 2}}, "no regex"),
        (dict, {"r": 8}, "a rank of 8"),
        (dict, {"r": 0}, "whole numbers above 0"),
        (dict, {"lora_alpha": "8"}, 'lora_alpha cannot be "8"'),
        (dict, {"rank_pattern": {"(": 2}}, "no regex"),
        (dict, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        (dict, {"use_dora": True}, "use_dora=true is not supported"),
        (dict, {"use_something_new": True}, "use_something_new"),
        (dict, {"lora_bias": True}, "lora_bias"),
        (dict, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (dict, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        (dict, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        (dict, {"lora_B_layout": "other"}, "lora_B_layout"),
    ],
)
def test_an_adapter_that_cannot_be_served_whole_is_refused_by_name(saved, spec, tmp_path, change, config, cause):
    with pytest.raises(StartupError, match=rf"cannot serve the adapter mine \({tmp_path}\): .*{cause}"):
        open_adapter("mine", str(copy_adapter(saved().folder, tmp_path, change, **config)), spec)


def test_damaged_and_missing_files_are_refused_and_a_pickle_of_tensors_is_read(saved, spec, tmp_path):
    def refusal(place=tmp_path):
        with pytest.raises(StartupError) as caught:
            open_adapter("mine", str(place), spec)
        return str(caught.value)

    assert all("is not a folder" in refusal(place) for place in (tmp_path / "gone", "", "~\0", "/" + "a" * 5000))
    assert "no adapter_config.json" in refusal()
    weights = copy_adapter(saved().folder, tmp_path) / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "truncated or damaged" in refusal()
    weights.unlink()
    assert "no adapter_model.safetensors" in refusal()
    torch.save({"code": print}, tmp_path / "adapter_model.bin")
    assert "holds more than tensors" in refusal()
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert open_adapter("mine", str(tmp_path), spec).adapter.rank == 4


def test_an_adapter_of_another_base_is_refused(model, saved, spec, tmp_path):
    with pytest.raises(StartupError, match=f"its base is {model('llama')}, and {model()} is served"):
        open_adapter("a", str(saved("llama").folder), spec)
    on_hub = replace(spec, name="unsloth/Qwen3.5-4B-GGUF:Q4_K_M", commit="0" * 40)

    def open_for(base):
        return open_adapter("a", str(copy_adapter(saved().folder, tmp_path, base_model_name_or_path=base)), on_hub)

    for base in (
        "Qwen/Qwen3.5-4B",
        "unsloth/Qwen3.5-4B-unsloth-bnb-4bit",
        "/only/on/the/trainer",
        str(model("published")),
    ):
        assert open_for(base).adapter.rank == 4
    twin = edit_tensors(shutil.copytree(model(), tmp_path / "twin"), lambda t: {n: t[n].flip(0) for n in t})
    for base in "Qwen/Qwen3.5-4B-Base", "Qwen/Qwen3.6-4B", str(model("olmo")), str(twin):
        with pytest.raises(StartupError, match="trained on another model"):
            open_for(base)


def test_limits_and_names_are_checked(model, engine, saved):
    modules = {"a": saved().folder}
    for options, cause in [
        ({"lora_modules": modules, "max_lora_rank": 2}, "its rank is 4, and --max-lora-rank is 2"),
        ({"lora_modules": {str(model()): saved().folder}}, "the model's own name"),
        ({"lora_modules": ["a=x", "a=y"]}, "two adapters called 'a'"),
        ({"lora_modules": ["just/a/path"]}, "takes NAME=PATH"),
        ({"lora_modules": ['{"name": "a", "path": 3}']}, "a needs a path"),
        ({"max_loras": 2}, "max_loras needs enable_lora"),
        ({"max_loras": 0}, "max_loras must be"),
    ]:
        with pytest.raises(StartupError, match=cause):
            LLM(model(), **options)
    assert read_modules(["a=x=1", '{"name": "b", "path": "y=2", "base_model_name": "c"}']) == {"a": "x=1", "b": "y=2"}
    for wanted, cause in [("b", "no adapter called 'b'"), (3, "a LoRARequest"), ([None, None], "one for each")]:
        with pytest.raises(RequestError, match=cause):
            engine().generate("w1", lora_request=wanted)


def test_memory_is_set_aside_for_as_many_adapters_as_were_asked_for(saved, spec):
    size = sum(tensor.numel() for tensor in load_file(saved().folder / "adapter_model.safetensors").values())
    opened = {"a": open_adapter("a", str(saved().folder), spec)}
    sized, config = with_adapters(
        spec, EngineConfig(enable_lora=True, max_loras=2, max_cpu_loras=3, max_lora_rank=8), opened
    )
    assert (config.max_loras, sized.adapter_bytes) == (3, 2 * (size + 2 * 2 * size))
    with pytest.raises(StartupError, match="of adapters"):
        fit_config(replace(config, device="cpu"), replace(sized, adapter_bytes=1 << 50))
