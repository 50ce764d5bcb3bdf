"""Speculative decoding in the engine: the head against transformers, and what drafts must leave alone."""

import json
import shutil

import pytest
import torch

from support.drafts import force_drafts
from support.models import SMOLLM, edit_config, edit_tensors, rename, smollm_commit, stoppable_exchange, token_ids
from warmstate import LLM, SamplingParams, StartupError
from warmstate.runtime.worker import memory

GREEDY = SamplingParams(max_tokens=24, temperature=0, logprobs=0, ignore_eos=True)
OFF = {"method": "none"}


def engine(folder, **options):
    llm = LLM(folder, **{"dtype": "float32", "cache_memory": "16MiB", "device": "cpu", "max_model_len": 2048} | options)
    llm._engine.worker.memory.bytes.fill_(0xFF)
    return llm


@torch.no_grad()
def oracle_draft_logits(folder, ids, depth):
    """The head's logits for `depth` greedy drafts after `ids`."""
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    head, logits = MtpModel.from_pretrained(model).float(), []
    hidden, tokens = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state, ids[1:]
    for _ in range(depth):
        guess = head.forward_layer(0, hidden, torch.arange(len(tokens))[None], None, torch.tensor([tokens]))[:, -1:]
        logits.append(model.lm_head(guess)[0])
        hidden, tokens = torch.cat([hidden, guess], 1), [*tokens, int(logits[-1].argmax())]
    return torch.cat(logits)


def draft_logits(llm, prompt):
    """Gives a completion, and the head's logits in its first decode step, which drafts three tokens."""
    model, seen = llm._engine.worker.model, []

    def exact_logits(hidden):
        seen.append(model.logits(hidden).clone())
        return seen[-1]

    model.draft_logits = exact_logits
    [completion] = llm.generate([prompt], GREEDY)
    return completion, torch.cat(seen[:3])


@pytest.fixture
def for_the_oracle(model, tmp_path):
    def copy(name):
        folder = shutil.copytree(model(name), tmp_path / name)
        return edit_config(folder, num_mtp_layers=1, mtp_layer_types=["full_attention"])

    return copy


def head_errors(folder, llm):
    """Cold, then after a hit on a reply's end that was reached by drafts, and after one on a snapshot."""
    errors, cached, prompt = [], [], token_ids(40)
    for _ in range(3):
        completion, logits = draft_logits(llm, prompt)
        errors.append(float((logits - oracle_draft_logits(folder, prompt + completion.token_ids[:1], 3)).abs().max()))
        cached.append(completion.cached_tokens)
        prompt = prompt + completion.token_ids if len(cached) == 1 else prompt[:32] + token_ids(1)
    assert cached == [0, 63, 32]
    return errors


THREE = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.mark.parametrize("name", ["mtp", "mtp_moe"])
def test_the_heads_logits_match_transformers_cold_and_after_hits(for_the_oracle, name):
    folder = for_the_oracle(name)
    llm = force_drafts(engine(folder, speculative_config=THREE))
    assert llm._engine.worker.info.warnings == []
    assert max(head_errors(folder, llm)) < 2e-4
    drafts = llm.cache_stats()["drafts"]
    assert 0 < drafts["accepted"] < drafts["proposed"]


def test_that_test_notices_a_lost_last_hidden_state(for_the_oracle, monkeypatch):
    folder, restore = for_the_oracle("mtp"), memory.restore_linear_state_slots

    def lossy(kernels, states, ops, has_initial_state):
        failed = restore(kernels, states, ops, has_initial_state)
        states[-1][:, [op.linear_state_id for op in ops]] = 0
        return failed

    monkeypatch.setattr(memory, "restore_linear_state_slots", lossy)
    cold, *warm = head_errors(folder, force_drafts(engine(folder, speculative_config=THREE)))
    assert cold < 2e-4 and min(warm) > 2e-3


def test_drafts_are_on_by_default_and_can_be_turned_off(model):
    on, off, prompt = engine(model("mtp")), engine(model("mtp"), speculative_config=OFF), token_ids(20)
    assert on.generate([prompt], GREEDY) == off.generate([prompt], GREEDY)
    assert on.cache_stats()["drafts"]["proposed"] > 0
    assert off.cache_stats()["drafts"] == {"proposed": 0, "accepted": 0}
    assert "draft_kv" not in off._engine.worker.memory.tensors


@pytest.mark.parametrize(("rows", "plans"), [(1, 38), (4, 13), (12, 9)])
def test_a_batch_that_gains_nothing_from_drafts_is_planned_seldom_and_drafts_again_when_they_pay(model, rows, plans):
    asked, pays = [], False
    llm = force_drafts(engine(model("mtp")), lambda most: asked.append(most) or most * pays)
    prompts, params = [token_ids(3) for _ in range(rows)], SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    plain = llm.generate(prompts, params)
    assert len(asked) == rows * plans
    pays = True
    assert [done.token_ids for done in llm.generate(prompts, params)] == [done.token_ids for done in plain]
    assert llm.cache_stats()["drafts"]["accepted"] > 0


def test_the_head_draws_the_noise_of_the_position_that_it_guesses(model):
    """At this temperature nearly any token may come, so a draft with noise of its own would hardly ever be right."""
    llm = force_drafts(engine(model("mtp"), speculative_config={"method": "mtp", "num_speculative_tokens": 2}))
    llm.generate([token_ids(9)], SamplingParams(max_tokens=60, temperature=30, seed=0, ignore_eos=True))
    drafts = llm.cache_stats()["drafts"]
    assert drafts["accepted"] > 0.7 * drafts["proposed"] > 0


@pytest.mark.parametrize("end", ["length", "stop"])
def test_a_replys_checkpoint_ends_before_its_last_token_wherever_that_falls_among_the_drafts(model, end):
    llm, plain = force_drafts(engine(model("mtp"))), engine(model("mtp"), speculative_config=OFF)
    for length in range(2, 10):
        prompt, reply = stoppable_exchange(plain, length)
        limit = {"max_tokens": length} if end == "length" else {"max_tokens": 24, "stop_token_ids": reply[-1:]}
        [first] = llm.generate([prompt], SamplingParams(temperature=0, ignore_eos=True, **limit))
        assert (first.token_ids, first.finish_reason) == (reply, end)
        [warm], [cold] = (side.generate([[*prompt, *reply, 11]], GREEDY) for side in (llm, plain))
        assert (warm.cached_tokens, warm.logprobs) == (len(prompt) + length - 1, cold.logprobs)


@pytest.mark.downloads
def test_real_text_that_is_copied_comes_from_ngrams():
    code = "".join(f"def {name}(a, b):\n    return a {sign} b\n\n" for name, sign in [("add", "+"), ("subtract", "-")])
    prompt, params = code * 2 + code[:14], SamplingParams(max_tokens=25, temperature=0, logprobs=2)
    options = {"revision": smollm_commit(), "dtype": "auto"}
    llm, plain = force_drafts(engine(SMOLLM, **options)), engine(SMOLLM, **options, speculative_config=OFF)
    assert llm.generate(prompt, params) == plain.generate(prompt, params)
    assert llm.cache_stats()["drafts"]["accepted"] >= 18


@pytest.mark.parametrize(("writer", "reader"), [(OFF, None), (None, OFF), (None, None)], ids=str)
def test_a_disk_cache_hits_whether_or_not_its_writer_ran_the_head(model, tmp_path, writer, reader):
    """Without the head, an entry is as the first release wrote it."""
    prompt = token_ids(900)
    [cold] = engine(model("mtp"), disk_cache=tmp_path, speculative_config=writer).generate([prompt], GREEDY)
    llm = force_drafts(engine(model("mtp"), disk_cache=tmp_path, speculative_config=reader))
    llm._engine.scheduler.caches.tiers.speeds.seconds_per_token = 1
    [warm] = llm.generate([prompt], GREEDY)
    assert (warm.cached_tokens, warm.token_ids, warm.logprobs) == (896, cold.token_ids, cold.logprobs)
    assert bool(llm.cache_stats()["drafts"]["accepted"]) == (reader is None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {n: v for n, v in t.items() if n != "mtp.norm.weight"}, "lacks the tensor mtp.norm.weight"),
        (lambda t: t | {"mtp.fc.weight": torch.ones(3)}, "mtp.fc.weight has shape [3]"),
        (lambda t: t | {"mtp.layers.1.norm.weight": torch.ones(3)}, "such as mtp.layers.1.norm.weight"),
    ],
)
def test_an_incomplete_head_is_a_warning(model, tmp_path, change, cause):
    llm = engine(edit_tensors(shutil.copytree(model("mtp"), tmp_path / "model"), change))
    [warning] = llm._engine.worker.info.warnings
    assert warning.startswith("the MTP head is incomplete") and cause in warning
    prompt = token_ids(20)
    assert llm.generate([prompt], GREEDY) == engine(model("mtp")).generate([prompt], GREEDY)


def test_a_head_under_the_models_prefix_is_found(model, tmp_path):
    folder = edit_tensors(
        shutil.copytree(model("mtp"), tmp_path / "model"), lambda t: rename(t, ("mtp.", "model.mtp."))
    )
    assert engine(folder)._engine.worker.model.draft_head


@pytest.mark.parametrize(
    "text",
    [
        '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}',
        '{"method": "ngram", "num_speculative_tokens": 64, "prompt_lookup_max": 1, "model": null}',
    ],
)
def test_vllms_settings_are_taken(model, text):
    llm = engine(model("mtp"), speculative_config=json.loads(text))
    assert bool(llm._engine.worker.model.draft_head) == ("mtp" in text)
    assert len(force_drafts(llm).generate([[5] * 9], GREEDY)[0].token_ids) == 24


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle3"}, "'eagle3'; it can be auto, mtp"),
        ({"model": "a/draft"}, "has 'model'; it takes method"),
        ({"num_speculative_tokens": "2"}, "num_speculative_tokens in speculative_config must be a whole number"),
        ({"num_speculative_tokens": -1}, "at least 0"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min is above"),
        ("mtp", "speculative_config cannot be read from 'mtp'"),
        (["mtp"], "must be a mapping"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(config, message):
    with pytest.raises(StartupError, match=message):
        LLM("never opened", speculative_config=config)
