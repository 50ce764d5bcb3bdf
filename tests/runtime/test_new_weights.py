"""New weights in a running engine: what is loaded, what is refused, and what becomes of the cache and of requests."""

import gc
import json
import shutil
import weakref
from dataclasses import replace

import pytest
import torch

from support.models import completion_error, edit_config, edit_tensors, retrained, token_ids, zero_tail
from support.shards import SplitLLM
from support.tower import Picture, ask, reply_error, words
from warmstate import LLM, SamplingParams
from warmstate.actors.client.subscription import RetryState, Subscription
from warmstate.cache.hashing import HashedTokens, root_hash
from warmstate.runtime.models.updates import prepare_update
from warmstate.runtime.protocol.request import Output, Request
from warmstate.runtime.protocol.versions import Version
from warmstate.runtime.scheduling.pausing import Pause
from warmstate.runtime.weights.copies import Copies
from warmstate.runtime.weights.identity import digest_of
from warmstate.runtime.worker import startup

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
OPTIONS = {"device": "cpu", "dtype": "float32", "cache_memory": "32MiB", "threads": 1, "max_num_seqs": 4}
PROMPT = token_ids(100)
NORM = "model.norm.weight"


def reply(llm, prompt=PROMPT):
    [completion] = llm.generate([prompt], GREEDY)
    return (completion.token_ids, completion.logprobs), completion.cached_tokens


def without(prefix):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


@pytest.fixture(scope="module")
def first(model):
    return model("mtp")


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    return retrained(first, tmp_path_factory.mktemp("second") / "model")


@pytest.fixture(scope="module")
def fresh(second):
    """It has never had other weights than the second."""
    return LLM(second, **OPTIONS, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def shared(first, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    tiers = {"host_cache_memory": "32MiB", "disk_cache": folder / "disk", "updates_dir": folder / "copies"}
    return LLM(first, **OPTIONS, **tiers)


@pytest.fixture
def llm(shared, first):
    if shared._intake.spec.identity.weights != digest_of([first / "model.safetensors"]):
        shared.update_weights(first)
    shared.reset_cache()
    return shared


def test_no_tier_gives_old_state_to_new_weights_and_the_disk_still_has_it_for_the_old(llm, first, second, fresh):
    old, _ = reply(llm)
    assert [tier["checkpoints"] > 0 for tier in llm.cache_stats()["tiers"].values()] == [True, True]
    llm.update_weights(second)
    new, _ = reply(fresh)
    assert new != old and reply(llm) == (new, 0)
    assert reply(llm) == (new, 96)

    llm.update_weights(first)
    assert llm._engine.scheduler.caches.tiers.depths(llm._intake.prompt(PROMPT)) == {"device": 0, "host": 0, "disk": 96}
    assert reply(llm)[0] == old
    llm.reset_cache()
    assert llm.cache_stats()["tiers"]["disk"]["bytes"] == 0


def test_a_prompts_kept_scores_are_not_given_to_new_weights(llm, second, fresh):
    def scores(llm):
        [completion] = llm.generate([PROMPT], replace(GREEDY, prompt_logprobs=0))
        return completion.prompt_logprobs, completion.cached_tokens

    old, _ = scores(llm)
    assert scores(llm) == (old, 96)
    llm.update_weights(second)
    assert scores(llm) == scores(fresh) != (old, 0)


def test_every_tensor_is_replaced_and_the_old_ones_are_gone_before_the_new_are_read(llm, second, fresh, monkeypatch):
    worker = llm._engine.worker
    old = [weakref.ref(weight) for weight in (worker.model.head, worker.model.blocks[0].mixer.in_proj)]
    load_model, alive = startup.load_model, []
    monkeypatch.setattr(startup, "load_model", lambda *a: alive.extend(ref() for ref in old) or load_model(*a))
    llm.update_weights(second)
    assert alive == [None, None]
    ours, theirs = worker.model, fresh._engine.worker.model
    assert ours.draft_head.join.fc.data.equal(theirs.draft_head.join.fc.data)
    assert ours.coarse_head.data.equal(theirs.coarse_head.data)
    assert worker._runner.has_graph(1, 1)


def test_a_draft_head_that_the_trainer_left_out_stays(llm, second, fresh, tmp_path, caplog):
    head = llm._engine.worker.model.draft_head.join.fc.data.clone()
    folder = edit_tensors(shutil.copytree(second, tmp_path / "model"), without("mtp."))
    (folder / "config.json").unlink()
    for _ in range(2):
        llm.update_weights(folder)
    assert "no draft head" in caplog.text
    assert llm._engine.worker.model.draft_head.join.fc.data.equal(head)
    assert reply(llm)[0] == reply(fresh)[0]


def test_a_tower_is_updated_and_stays_if_a_trainer_saves_only_the_language_model_over_it(model, tmp_path):
    from transformers import AutoModelForCausalLM

    folder, prompt = shutil.copytree(model("vision"), tmp_path / "model"), [*words(20), Picture(2, 2), *words(2)]
    llm = LLM(folder, **OPTIONS, enable_weight_updates=True, updates_dir=tmp_path / "copies")
    [old] = ask(llm, prompt)
    AutoModelForCausalLM.from_pretrained(model("vision")).save_pretrained(folder)
    for _ in range(2):  # the second time the name of the image's features is the same too
        llm.update_weights(folder)
        assert ask(llm, prompt) == [old]

    llm.update_weights(newer := retrained(model("vision"), tmp_path / "newer"))
    assert reply_error(newer, prompt, ask(llm, prompt)[0]) < 2e-4
    with pytest.raises(ValueError, match=r"in the vision tower, .* lacks the tensor [^;]*$"):
        llm.update_weights(edit_tensors(newer, without("model.visual.merger")))


def test_each_worker_of_a_split_model_loads_its_slice_from_another_layout(model, tmp_path):
    llm, newer = SplitLLM(model("moe_published"), 2), retrained(model("moe"), tmp_path / "newer")
    group, config, copies = llm.group, llm._engine.config, Copies(tmp_path)
    spec, _ = prepare_update(llm._intake.spec, str(newer), config, copies)
    group._on_each(group.workers, lambda worker: startup.replace_weights(worker, spec, config))
    assert completion_error(newer, llm.generate([PROMPT], GREEDY)[0]) < 2e-4


def name_a_shard_outside(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "../model.safetensors"}}))


DAMAGES = {
    "not a folder": shutil.rmtree,
    "has no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "holds an adapter": lambda f: (f / "adapter_config.json").write_text("{}"),
    "not in its folder": name_a_shard_outside,
    "truncated": lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
    "ends in zeros": lambda f: zero_tail(f / "model.safetensors", 1 << 16),
    f"lacks the tensor {NORM}": lambda f: edit_tensors(f, without(NORM)),
    "has shape": lambda f: edit_tensors(f, lambda t: t | {NORM: torch.ones(3)}),
    "unknown tensors": lambda f: edit_tensors(f, lambda t: t | {"score.weight": torch.ones(3)}),
    "MTP head is incomplete": lambda f: edit_tensors(f, without("mtp.fc")),
    "NaN": lambda f: edit_tensors(f, lambda t: t | {NORM: t[NORM].index_fill(0, torch.tensor(5), torch.nan)}),
    "layers and sizes": lambda f: edit_config(f, rms_norm_eps=0.1),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_bad_weights_are_refused_before_anything_is_touched(llm, second, tmp_path, cause):
    folder = shutil.copytree(second, tmp_path / "model")
    DAMAGES[cause](folder)
    model = llm._engine.worker.model
    with pytest.raises(ValueError, match=cause) as refusal:
        llm.update_weights(folder)
    assert "warmstate-copies" not in str(refusal.value)
    assert llm._engine.worker.model is model
    assert len(list(llm._engine.config.updates_dir.glob("*/*/"))) <= 1


def test_a_load_that_fails_goes_back_to_weights_whose_folder_is_gone(llm, first, second, tmp_path, monkeypatch):
    llm.update_weights(folder := shutil.copytree(second, tmp_path / "model"))
    shutil.rmtree(folder)
    expected, load_model = reply(llm)[0], startup.load_model

    def fail_once(*arguments):
        monkeypatch.setattr(startup, "load_model", load_model)
        raise MemoryError

    monkeypatch.setattr(startup, "load_model", fail_once)
    with pytest.raises(MemoryError):
        llm.update_weights(first)
    assert reply(llm)[0] == expected


def test_requests_that_were_hashed_or_begun_before_an_update_get_only_the_new_weights_state(llm, second, fresh):
    engine, intake, params = llm._engine, llm._intake, replace(GREEDY, max_tokens=40)
    [begun], [late] = (intake.requests(intake.prompt(prompt), params) for prompt in (PROMPT, token_ids(70)))
    pause, tokens = Pause(engine.scheduler, intake.tag), {begun.id: [], late.id: []}

    def step():
        for output in engine.step():
            tokens[output.request_id] += output.token_ids

    pause.add([begun])
    while not tokens[begun.id]:
        step()
    pause.set_mode("keep")
    while not pause.is_quiet:
        step()
    assert not pause.takes([late]) and engine.scheduler.schedule() is None
    kept = list(tokens[begun.id])
    pause.begin_change()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "run_until_idle", lambda: None)
        patch.setattr(engine.scheduler, "forget_weights", lambda: None)
        llm.update_weights(second)
    pause.end_change(intake.tag)
    pause.set_mode(None)
    pause.add([late])
    while not engine.scheduler.is_idle:
        step()

    [rest] = fresh.generate([PROMPT + kept], replace(params, max_tokens=40 - len(kept)))
    assert len(kept) < 40 and tokens[begun.id] == kept + rest.token_ids
    assert reply(llm, PROMPT + tokens[begun.id])[1] == 0
    assert reply(llm, list(late.prompt.ids)) == (reply(fresh, list(late.prompt.ids))[0], 64)


@pytest.mark.parametrize("keeps_replies", [False, True])
def test_a_reply_from_a_lost_rank_goes_on_under_new_weights_only_after_a_pause_that_kept_it(keeps_replies):
    subscription = Subscription(["a"])
    state = RetryState([Request("a", HashedTokens(root_hash(""), 16, [1]), GREEDY, 9)], subscription)
    for version in (Version(), Version().successor(None, keeps_replies)):
        state.accept(state.progress["a"], Output("a", [5], 0, version=version), 0)
    assert (state.progress["a"].reply, bool(subscription.failure)) == (
        ([5, 5], False) if keeps_replies else ([5], True)
    )


def test_copies_go_with_their_process_and_those_of_a_killed_one_with_the_next(tmp_path):
    living = Copies(tmp_path)
    [root] = tmp_path.iterdir()
    shutil.copytree(root, f"{root}-killed")
    Copies(tmp_path)
    gc.collect()
    assert list(tmp_path.iterdir()) == [root]
    living.close()
    assert not list(tmp_path.iterdir())
