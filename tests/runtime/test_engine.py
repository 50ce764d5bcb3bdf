"""The engine on real tensors, against transformers."""

import pytest
import torch

from support.models import SMOLLM, completion_error, oracle, oracle_logprobs, smollm_commit, token_ids
from warmstate import LLM, RequestError, SamplingParams
from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.reference import Kernels
from warmstate.runtime.worker import memory, startup
from warmstate.runtime.worker.sampling import SCORED_AT_ONCE

GREEDY = SamplingParams(max_tokens=7, temperature=0, logprobs=0, ignore_eos=True)
EXACT = 2e-4
HYBRIDS = ("dense", "moe", "next", "granite", "granite_moe", "nemotron", "lfm2", "lfm2_moe", "olmo")
HYBRIDS += ("lfm3", "falcon", "kimi", "ling")
VARIANTS = ("lfm3_plain", "falcon_norm", "falcon_norm_first")


def engine(folder, **options):
    """Its arena starts as NaN, so whatever is read before it is written shows."""
    llm = LLM(folder, **{"dtype": "float32", "cache_memory": "16MiB", "device": "cpu", "max_model_len": 2048} | options)
    llm._engine.worker.memory.bytes.fill_(0xFF)
    return llm


def cold_then_warm(llm):
    cold = llm.generate([token_ids(length) for length in (1, 2, 16, 17, 150)], GREEDY)
    warm = llm.generate([c.prompt_token_ids + c.token_ids + token_ids(i) for i, c in enumerate(cold)], GREEDY)
    assert [c.cached_tokens for c in warm] == [len(c.prompt_token_ids) + 6 for c in cold]
    return cold + warm


@pytest.mark.parametrize(
    ("name", "oracle_name"),
    [(name, name) for name in (*HYBRIDS, *VARIANTS, "nemotron_latent", "olmo_rope", "llama", "qwen3", "qwen3_moe")]
    + [(name, name) for name in ("qwen4", "qwen4_moe", "qwen4_exp")]
    + [("published", "dense"), ("moe_published", "moe"), ("fp8", "fp8_widened")],
)
def test_every_family_and_layout_matches_transformers_cold_and_warm(model, name, oracle_name):
    llm = engine(model(name), max_num_batched_tokens=64)
    assert llm._engine.worker.info.warnings == []
    assert max(completion_error(model(oracle_name), c) for c in cold_then_warm(llm)) < EXACT


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"enforce_eager": True}, EXACT),
        ({"block_size": 5}, EXACT),
        ({"dtype": "bfloat16"}, 0.2),
    ],
)
def test_other_settings_change_only_the_rounding(model, options, limit):
    assert max(completion_error(model(), c) for c in cold_then_warm(engine(model(), **options))) < limit


@pytest.mark.downloads
def test_int8_stays_close_to_float32_on_real_weights():
    text = "The tide came in over the flats, and the boats that had lain on their sides all day stood up one by one."
    [scored] = engine(SMOLLM, revision=smollm_commit(), dtype="auto", quantization="int8").generate(
        text, SamplingParams(max_tokens=0, prompt_logprobs=0)
    )
    ids = scored.prompt_token_ids
    wanted = oracle_logprobs(SMOLLM, ids)[range(len(ids) - 1), ids[1:]]
    assert (torch.tensor([score.logprob for score in scored.prompt_logprobs]) - wanted).abs().mean() < 0.15


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", ["dense", "nemotron", "lfm2_moe"])
def test_in_bf16_and_int8_a_hit_inside_a_prompt_changes_no_bit(model, name, quantization):
    llm, shared = engine(model(name), dtype="bfloat16", quantization=quantization), token_ids(100)
    assert llm._engine.worker.info.warnings == []
    llm.generate([shared], GREEDY)
    prompt = shared + token_ids(40)
    warm, cold = (llm.generate([prompt], GREEDY, cache_salt=salt)[0] for salt in (None, "cold"))
    assert (warm.cached_tokens, cold.cached_tokens) == (96, 0)
    assert warm.logprobs == cold.logprobs


@pytest.mark.parametrize("name", ["moe", "nemotron_latent", "lfm2_moe", "olmo", "lfm3"])
def test_the_reference_kernels_give_the_same_answers(model, monkeypatch, name):
    monkeypatch.setattr(startup, "choose_kernels", lambda device, dtype, *_: (Kernels(device, dtype), "no compiler"))
    llm = engine(model(name))
    assert "no compiler" in llm._engine.worker.info.warnings
    assert max(completion_error(model(name), c) for c in cold_then_warm(llm)) < EXACT


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs two instruction sets")
def test_an_instruction_set_that_fails_its_check_gives_way_to_the_next(model, monkeypatch):
    first, second = (f"cpu ({isa})" for isa in instruction_sets()[:2])

    class Faulty(CpuKernels):
        def matmul(self, *arguments):
            y = super().matmul(*arguments)
            return 2 * y if self.name == first else y

    monkeypatch.setattr(startup, "choose_kernels", lambda device, dtype, *_: (Faulty(dtype, 1), None))
    llm = engine(model())
    [warning] = llm._engine.worker.info.warnings
    assert warning == f"KERNEL CHECK FAILED: matmul: differs from the reference by 1.0e+00; using {second}"
    assert torch.get_num_threads() == 1, "PyTorch's threads would spin against the native ones"
    assert max(completion_error(model(), c) for c in cold_then_warm(llm)) < EXACT


class InheritsAKernel(CpuKernels):
    gated_rms_norm = Kernels.gated_rms_norm


class DropsACall(CpuKernels):
    def _call(self, op, *arguments):
        if self._graph is None or op != "gated_rms_norm":
            super()._call(op, *arguments)


@pytest.mark.parametrize(
    ("backend", "cause"), [(InheritsAKernel, "which is not a native kernel"), (DropsACall, "differs from an eager run")]
)
def test_a_graph_that_lacks_a_kernel_is_never_launched(model, monkeypatch, backend, cause):
    monkeypatch.setattr(startup, "choose_kernels", lambda device, dtype, *_: (backend(dtype, 1), None))
    llm = engine(model())
    [warning] = llm._engine.worker.info.warnings
    assert cause in warning and warning.endswith("decodes run eagerly")
    assert max(completion_error(model(), c) for c in cold_then_warm(llm)) < EXACT


@pytest.mark.parametrize("name", HYBRIDS)
def test_these_checks_notice_any_lost_field_of_a_state(model, monkeypatch, name):
    llm, restore = engine(model(name)), memory.restore_linear_state_slots

    def lossy(kernels, states, ops, has_initial_state):
        failed = restore(kernels, states, ops, has_initial_state)
        lost.zero_()
        return failed

    for field in llm._engine.worker.memory.tensors.keys() - {"kv"}:
        lost = llm._engine.worker.memory.tensors[field]
        [cold] = llm.generate([token_ids(100)], GREEDY)
        with monkeypatch.context() as patch:
            patch.setattr(memory, "restore_linear_state_slots", lossy)
            [warm] = llm.generate([cold.prompt_token_ids + cold.token_ids], GREEDY)
        assert warm.cached_tokens == 106
        assert completion_error(model(name), warm) > 100 * EXACT


def test_a_promotion_moves_no_bytes(model):
    llm = engine(model(), max_num_batched_tokens=32)
    scheduler, worker = llm._engine.scheduler, llm._engine.worker
    scheduler.add(*llm._intake.requests(llm._intake.prompt(token_ids(40)), GREEDY))
    step = scheduler.schedule()
    result = worker.execute(step)
    written = worker.memory.tensors["ssm"].isfinite().all(0).flatten(1).all(1).nonzero().flatten().tolist()
    before = worker.memory.bytes.clone()
    scheduler.commit(result)
    assert torch.equal(worker.memory.bytes, before)
    assert written == [scheduler.caches.device.match(step.rows[0].op.save_prefix_hash).slot]


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_failed_restore_starts_cold_and_gives_the_right_answer(model, monkeypatch, failures):
    llm, prompt = engine(model(), cache_policy="lru"), token_ids(100)
    llm.generate([prompt], GREEDY)
    restore, left = memory.restore_linear_state_slots, iter(range(failures))

    def sabotaged(kernels, states, ops, has_initial_state):
        if next(left, None) is not None:
            ops[0].restore_src_slot_id = -1
        return restore(kernels, states, ops, has_initial_state)

    monkeypatch.setattr(memory, "restore_linear_state_slots", sabotaged)
    [warm] = llm.generate([prompt + token_ids(40)], GREEDY)
    assert completion_error(model(), warm) < EXACT
    assert (warm.cached_tokens, llm.cache_stats()["restore_failures"]) == (0, 1)


def test_a_non_finite_state_is_never_published(model):
    llm = engine(model())
    layer = llm._engine.worker.model.blocks[4].mixer
    layer.rule.decay[0, 0] = torch.nan
    [reply] = llm.generate([token_ids(40)], GREEDY)
    assert (reply.finish_reason, reply.token_ids) == ("error", [])
    assert llm.cache_stats()["slots"]["checkpoint"] == 0


def test_seeded_sampling_survives_preemption(model):
    prompts = [token_ids(20) for _ in range(6)]
    params = SamplingParams(max_tokens=150, seed=5, top_p=0.9, frequency_penalty=0.5, ignore_eos=True)
    roomy, tight = engine(model()), engine(model(), cache_memory="400KiB")
    alone = [roomy.generate([prompt], params)[0].token_ids for prompt in prompts]
    assert [c.token_ids for c in tight.generate(prompts, params)] == alone
    assert tight.cache_stats()["preemptions"] > 0


def test_prompt_logprobs_match_transformers_cold_and_warm(model):
    llm, prompt = engine(model(), max_num_batched_tokens=50), token_ids(130)
    for hit in (0, 128):
        [scored] = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=2))
        assert (scored.cached_tokens, scored.token_ids, scored.finish_reason) == (hit, [], "length")
    wanted = oracle_logprobs(model(), prompt)[:-1]
    assert [s.logprob for s in scored.prompt_logprobs] == pytest.approx(
        wanted[range(129), prompt[1:]].tolist(), abs=EXACT
    )
    assert [s.top[0][0] for s in scored.prompt_logprobs] == wanted.argmax(-1).tolist()
    ranks = (wanted >= wanted[range(129), prompt[1:]][:, None]).sum(-1).tolist()
    assert [s.rank for s in scored.prompt_logprobs] == pytest.approx(ranks, abs=1)
    assert llm.generate([prompt], GREEDY)[0].cached_tokens == 128


def test_scoring_a_prompt_allocates_nothing_as_wide_as_the_vocabulary(model):
    llm = engine(model())
    with torch.profiler.profile(profile_memory=True) as profile:
        llm.generate([token_ids(130)], SamplingParams(max_tokens=0, prompt_logprobs=2))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < SCORED_AT_ONCE * 1000 * 4


def test_penalties_and_biases_follow_their_definitions(model):
    prompt, bias = list(range(100, 130)), {17: 6.0, 400: -100.0}
    penalties = {"repetition_penalty": 1.4, "presence_penalty": -2.0, "frequency_penalty": 0.6}
    [got] = engine(model()).generate(
        [prompt], SamplingParams(max_tokens=25, temperature=0, logit_bias=bias, **penalties)
    )
    rows = oracle(model())(torch.tensor([prompt + got.token_ids])).logits[0, 29:-1].detach()
    for i, logits in enumerate(rows):
        seen, counts = (
            list({*prompt, *got.token_ids[:i]}),
            torch.bincount(torch.tensor(got.token_ids[:i]).long(), minlength=1000),
        )
        logits[seen] = torch.minimum(logits[seen] / 1.4, logits[seen] * 1.4)
        logits -= 0.6 * counts - 2.0 * (counts > 0)
        logits[list(bias)] += torch.tensor(list(bias.values()))
    assert got.token_ids == rows.argmax(-1).tolist()
    assert len(set(got.token_ids)) < 25


def test_without_prefix_caching_nothing_is_kept(model):
    llm, prompt = engine(model(), enable_prefix_caching=False), token_ids(100)
    assert [llm.generate([prompt], GREEDY)[0].cached_tokens for _ in range(2)] == [0, 0]
    assert llm.cache_stats()["kv_bytes"] == llm.cache_stats()["state_bytes"] == 0


@pytest.mark.parametrize(("prompt", "cause"), [([], "empty"), ([1000], "vocabulary"), ([1] * 2048, "2048 tokens")])
def test_a_bad_prompt_is_refused_before_anything_runs(model, prompt, cause):
    llm = engine(model())
    with pytest.raises(RequestError, match=cause):
        llm.generate([[1, 2], prompt], GREEDY)
    assert llm.cache_stats()["prompt_tokens"] == 0


@pytest.mark.downloads
def test_smollm2_writes_what_transformers_writes_cold_and_warm():
    llm = engine(SMOLLM, revision=smollm_commit(), cache_memory="64MiB", max_model_len=512)
    hf = llm._intake.tokenizer.hf
    question = {"role": "user", "content": "Why is the sky blue, and why are sunsets red? Keep it short."}
    prompt = hf.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
    inputs = hf(prompt, return_tensors="pt")
    ids = oracle(SMOLLM).generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs.input_ids.shape[1] :]
    cold, warm = (llm.generate(prompt, SamplingParams(max_tokens=40, temperature=0))[0] for _ in range(2))
    assert cold.text == warm.text == hf.decode(ids, skip_special_tokens=True)
    assert cold.cached_tokens == 0 and warm.cached_tokens >= 32
