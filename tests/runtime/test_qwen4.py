"""What only Qwen4 has, in the engine: its states, its draft head, its images and its config."""

import contextlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from test_drafts import GREEDY, OFF, THREE, engine
from test_lower_tiers import lose_device, run, start

from support.drafts import force_drafts
from support.gguf_files import write_qwen4_gguf
from support.images import asking, noise, oracle_error
from support.models import completion_error, edit_config, token_ids, without_fla
from support.shards import SplitLLM
from support.tower import GREEDY as WITHOUT_PLACEHOLDERS
from support.tower import Picture, ask, reply_error, words
from warmstate import StartupError
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.worker import memory

EXACT = 2e-4


@contextlib.contextmanager
def losing(llm, field):
    """Every restore leaves zeros in this field."""
    restore = memory.restore_linear_state_slots

    def lossy(kernels, states, ops, has_initial_state):
        failed = restore(kernels, states, ops, has_initial_state)
        for op in ops:
            if op.restore_prefix_hash is not None:
                llm._engine.worker.memory.tensors[field][:, op.linear_state_id] = 0
        return failed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "restore_linear_state_slots", lossy)
        yield


def test_losing_any_field_of_a_slot_changes_the_reply(model):
    llm = engine(model("qwen4_exp"), speculative_config=OFF)
    fields = [field.name for field in open_model(str(model("qwen4_exp"))).dims.cache_fields("slot")]
    assert set(fields) == {"ssm", "conv", "kv_open_group", "ngram_tokens", "ngram_conv"}
    for field in fields:
        [cold] = llm.generate([token_ids(44)], GREEDY)
        with losing(llm, field):
            [warm] = llm.generate([cold.prompt_token_ids + cold.token_ids], GREEDY)
        assert warm.cached_tokens == 67  # three tokens into a group
        assert completion_error(model("qwen4_exp"), cold) < EXACT
        assert completion_error(model("qwen4_exp"), warm) > 20 * EXACT, field


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_checkpoint_from_a_lower_tier_gives_the_same_bits(model, tmp_path, tier):
    options = {"host_cache_memory": "16MiB"} if tier == "host" else {"disk_cache": tmp_path}
    llm, prompt = start(model("qwen4_mtp"), **options), token_ids(1000)
    cold = run(llm, prompt)
    lose_device(llm)
    assert run(llm, prompt) == replace(cold, cached_tokens=992)


@pytest.fixture(scope="module")
def oracle_draft_logits(model, tmp_path_factory):
    """Gives the head's logits for three greedy drafts. transformers has the head for `qwen4_moe`, the same model."""
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    folder = shutil.copytree(model("qwen4_mtp"), tmp_path_factory.mktemp("oracle") / "model")
    edit_config(folder, model_type="qwen4_moe_text", architectures=["Qwen4MoeForCausalLM"])
    with without_fla():
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    head, streams = MtpModel.from_pretrained(theirs).float(), []
    for owner in theirs.model, head.layers[0]:
        owner.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))

    @torch.no_grad()
    def logits_after(ids):
        theirs.model(torch.tensor([ids[:-1]]), use_cache=False)
        hidden, tokens, logits = streams.pop(), ids[1:], []
        for _ in range(3):
            guess = head.forward_layer(0, hidden, torch.arange(len(tokens))[None, None], None, torch.tensor([tokens]))
            logits.append(theirs.lm_head(guess[:, -1]))
            hidden, tokens = torch.cat([hidden, streams.pop()[:, -1:]], 1), [*tokens, int(logits[-1].argmax())]
        return torch.cat(logits)

    return logits_after


def record_draft_logits(llm):
    decoder, seen = llm._engine.worker.model, []
    draft_logits, decoder.coarse_head = decoder.draft_logits, None
    decoder.draft_logits = lambda hidden: seen.append(draft_logits(hidden).clone()) or seen[-1]
    return seen


def test_the_heads_logits_match_transformers_cold_and_after_hits(model, oracle_draft_logits):
    """The second hit is on a snapshot. Each prompt's first drafts stay within one group of the indexer."""
    llm = force_drafts(engine(model("qwen4_mtp"), speculative_config=THREE))
    seen, prompt, cached = record_draft_logits(llm), token_ids(49), []
    for _ in range(3):
        seen.clear()
        [reply] = llm.generate([prompt], GREEDY)
        assert (torch.cat(seen[:3]) - oracle_draft_logits(prompt + reply.token_ids[:1])).abs().max() < EXACT
        cached.append(reply.cached_tokens)
        prompt = prompt + reply.token_ids if len(cached) == 1 else prompt[:48] + token_ids(1)
    drafts = llm.cache_stats()["drafts"]
    assert cached == [0, 72, 48] and 0 < drafts["accepted"] < drafts["proposed"]


def test_losing_a_field_of_the_heads_changes_its_guesses_and_no_token(model):
    llm = force_drafts(engine(model("qwen4_mtp"), speculative_config=THREE))
    seen, prompt = record_draft_logits(llm), token_ids(49)

    def run_once():
        seen.clear()
        [reply] = llm.generate([prompt], GREEDY)
        return reply.logprobs, torch.cat(seen)

    logprobs, guesses = run_once()
    assert run_once()[1].equal(guesses)
    for field in "last_hidden", "draft_kv_open_group":
        with losing(llm, field):
            lossy_logprobs, lossy_guesses = run_once()
        assert lossy_logprobs == logprobs and not lossy_guesses.equal(guesses), field


def test_two_workers_draft_and_match_transformers(model):
    llm = SplitLLM(model("qwen4_mtp"), 2)
    for worker in llm.group.workers:
        worker.drafter.planner.plan = lambda offers: [len(offer.chances) for offer in offers]
    [reply] = llm.generate([token_ids(50)], GREEDY)
    assert llm.group.info.warnings == [] and llm.cache_stats()["drafts"]["accepted"]
    assert completion_error(model("qwen4_mtp"), reply) < EXACT


@pytest.mark.parametrize("joined", [True, False])
def test_a_gguf_file_matches_transformers_and_drafts_as_its_safetensors_do(model, tmp_path, monkeypatch, joined):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    file, prompt, guesses = write_qwen4_gguf(tmp_path, model("qwen4_mtp"), joined), token_ids(50), []
    for source in file, tmp_path:
        llm = force_drafts(engine(source, speculative_config=THREE))
        seen = record_draft_logits(llm)
        [reply] = llm.generate([prompt], GREEDY)
        assert llm._engine.worker.info.warnings == [] and completion_error(tmp_path, reply) < EXACT
        guesses.append(torch.cat(seen))
    torch.testing.assert_close(*guesses, atol=EXACT, rtol=0)


def test_images_match_transformers_and_a_hit_inside_one_has_the_same_bits(model):
    """The indexer's groups begin inside images and reach out of them, and n-grams see the placeholders' own id."""
    folder = model("qwen4_vision")
    llm, prompt = engine(folder, max_num_batched_tokens=19), [*words(6), Picture(5, 7), *words(2), Picture(3, 3), 30]
    [cold], [warm] = ask(llm, prompt), ask(llm, prompt)
    assert reply_error(folder, prompt, cold) < EXACT
    assert warm.cached_tokens == 48 and warm.bits == cold.bits
    [reply] = llm.chat(asking(noise(1)), WITHOUT_PLACEHOLDERS)
    logprobs = [score.logprob for score in reply.logprobs]
    assert oracle_error(folder, reply.prompt_token_ids, [1], reply.token_ids, logprobs) < 2e-3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"output_gate_type": "tanh"}, "tanh"),
        ({"attention_bias": True}, "attention_bias"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"hc_count": 1}, "hc_count"),
        ({"hc_lowrank": 0}, "hc_lowrank"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        (
            {f"indexer_{key}": None for key in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")},
            "indexer",
        ),
        ({"layer_types": ["linear_attention"] * 5}, "no attention layer"),
        ({"layer_types": ["linear_attention"] * 4 + ["sliding_attention"]}, "sliding_attention"),
        ({"ple_layer_ids": [2]}, "PLE"),
    ],
)
def test_a_config_that_we_would_run_wrongly_is_refused_by_name(model, tmp_path, changes, named):
    config = json.loads((model("qwen4_exp") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(StartupError, match=named):
        open_model(str(tmp_path))
