"""`LLM` as a program uses it: chats, several replies, progress, and what it refuses."""

import json
import threading
import weakref
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch

from support.chat import CODE, TOOLS, WEATHER, call, say
from warmstate import LLM, RequestError, SamplingParams, StartupError
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.models.overrides import override_generation
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.options import read_options

NO_THINKING = {"enable_thinking": False}
GREEDY = SamplingParams(temperature=0, max_tokens=8)
LONG = SamplingParams(seed=1, max_tokens=400)


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model(), device="cpu", cache_memory="32MiB", max_model_len=4096)


def test_a_chat_has_the_templates_prompt_and_goes_on_from_its_checkpoint(llm):
    messages = [
        say("system", "the river " * 30),
        say("user", [{"type": "text", "text": "the sea"}]),
        say("assistant", None, reasoning_content="so", tool_calls=[call("lookup", {"code": "abc"})]),
        say("tool", "rain", tool_call_id="call_1"),
    ]
    [reply] = llm.chat(messages, GREEDY, tools=TOOLS)
    by_name = sorted(TOOLS, key=lambda tool: tool["function"]["name"])
    rendered = llm._intake.tokenizer.hf.apply_chat_template(messages, by_name, add_generation_prompt=True)
    assert reply.prompt_token_ids == rendered["input_ids"]
    assert reply.reasoning and not reply.text
    [second] = llm.chat([*messages, reply.message, say("user", "and")], GREEDY, tools=TOOLS)
    assert second.cached_tokens >= 48


def test_a_forced_call_fits_its_schema_and_can_be_sent_back(llm):
    choice = {"type": "function", "function": {"name": "weather"}}
    question = [say("user", "the sky")]
    [reply] = llm.chat(question, LONG, tools=TOOLS, tool_choice=choice, chat_template_kwargs=NO_THINKING)
    [made] = reply.tool_calls
    assert (reply.finish_reason, made["function"]["name"]) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(made["function"]["arguments"]), WEATHER)
    [second] = llm.chat([*question, reply.message, say("tool", "rain", tool_call_id=made["id"])], GREEDY, tools=TOOLS)
    assert "<function=weather>" in llm._intake.tokenizer.decode(second.prompt_token_ids)


def test_each_conversation_gets_n_replies_in_its_schema(llm):
    chats = [[say("user", "a")], [say("user", "the sea")]]
    replies = llm.chat(chats, SamplingParams(n=3, max_tokens=99), schema=CODE, chat_template_kwargs=NO_THINKING)
    assert [reply.prompt_token_ids == replies[0].prompt_token_ids for reply in replies] == [True] * 3 + [False] * 3
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), CODE)


def test_n_replies_differ_and_the_first_is_the_one_that_its_seed_gives_alone(llm):
    replies = llm.generate(["a", "the sea"], [SamplingParams(n=3, seed=4), SamplingParams(seed=4)])
    assert len({tuple(reply.token_ids) for reply in replies}) == 4
    assert replies[0].token_ids == llm.generate("a", SamplingParams(seed=4))[0].token_ids


def test_the_n_replies_of_a_prompt_are_queued_as_one_group(llm, monkeypatch):
    scheduler, sizes = llm._engine.scheduler, []
    add = scheduler.add
    monkeypatch.setattr(scheduler, "add", lambda *requests: (sizes.append(len(requests)), add(*requests)))
    llm.generate(["a", "b"], [SamplingParams(n=3, max_tokens=1), SamplingParams(n=2, max_tokens=1)])
    llm.chat([say("user", "a")], SamplingParams(n=4, max_tokens=1))
    assert sizes == [3, 2, 4]


def test_the_calls_of_a_vllm_script(llm):
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("the river and the sea")
    tokenizer("the river and the sea", truncation=True, max_length=1)  # which must not reach the engine's
    prompts = ["the river and the sea", {"prompt": "the river and the sea"}, {"prompt_token_ids": ids}]
    prompts[1] |= {"prompt_token_ids": None, "multi_modal_data": None}
    results = llm.generate(prompts=prompts, sampling_params=replace(GREEDY, logprobs=0))
    assert [(result.prompt, result.prompt_token_ids) for result in results[1:]] == [(prompts[0], ids), (None, ids)]
    assert {result.outputs[0].text for result in results} == {llm.generate(prompts[2], GREEDY)[0].text}
    assert results[0].outputs[0].cumulative_logprob == sum(score.logprob for score in results[0].logprobs)
    several = llm.generate("a", SamplingParams(n=2, max_tokens=1))
    assert [result.index for result in several] == [0, 1] and not hasattr(several[0], "outputs")
    begun = [say("user", "a"), say("assistant", "the river")]
    [reply] = llm.chat(begun, sampling_params=GREEDY, continue_final_message=True)
    assert tokenizer.decode(reply.prompt_token_ids).endswith("the river")


def test_in_a_chat_an_unset_field_takes_the_models_default(llm, monkeypatch):
    spec = override_generation(llm._intake.spec, {"top_k": 1, "max_new_tokens": 30})
    monkeypatch.setattr(llm._intake, "spec", spec)
    warm = replace(SamplingParams(temperature=2), seed=3, ignore_eos=True)
    each = [warm, replace(warm, temperature=0), replace(warm, top_k=0), replace(warm, max_tokens=16)]
    unset, greedy, free, short = (reply.token_ids for reply in llm.chat([[say("user", "a")]] * 4, each))
    assert (len(unset), short) == (30, unset[:16]) and free != unset == greedy
    assert len(llm.generate("a", warm)[0].token_ids) == 16


def test_options_are_read_as_flags_are_and_a_seed_repeats_a_run(model):
    def run():
        texts = {"max_model_len": "1k", "speculative_config": '{"method": "none"}', "hf_overrides": "{}"}
        texts |= {"max_num_seqs": "2", "enforce_eager": "True", "cache_memory": "8MiB", "device": "cpu"}
        with LLM(model(), dtype=torch.float32, seed=7, trust_remote_code=True, **texts) as llm:
            capacity = llm._engine.worker.info.capacity
            assert (capacity.max_model_len, capacity.max_drafts, capacity.max_num_seqs) == (1000, 0, 2)
            return [reply.token_ids for reply in llm.generate(["a", "a"])]

    first, second = run()
    assert first != second and run() == [first, second]


def test_an_option_of_vllm_fares_as_its_flag_does(model, caplog):
    moot = {"tokenizer_mode": "auto", "swap_space": 4, "disable_log_stats": True, "enable_chunked_prefill": False}
    moot |= {"pipeline_parallel_size": 1, "compilation_config": {"level": 3}, "tokenizer": None, "load_format": "auto"}
    config, _ = read_options(moot | {"dtype": "float", "kv_cache_dtype": "bfloat16", "quantization": "awq"})
    assert config == EngineConfig(dtype="float32") and not caplog.text
    config, _ = read_options({"dtype": torch.float16, "kv_cache_dtype": "fp8_e5m2", "cpu_offload_gb": 4})
    assert config == EngineConfig(dtype="bfloat16", kv_cache_dtype="fp8") and len(caplog.records) == 3
    LLM(model(), quantization="awq", device="cpu", cache_memory="8MiB").close()
    assert "is not quantised" in caplog.text


@pytest.mark.parametrize(
    "option",
    [
        {"max_model_length": 9},
        {"threads": "many"},
        {"hf_overrides": "[]"},
        {"load_format": "dummy"},
        {"runner": "pooling"},
        {"rope_scaling": {"factor": 2}},
        {"structured_outputs_config": {"enable_in_reasoning": True}},
    ],
)
def test_a_bad_option_is_named(model, option):
    with pytest.raises(StartupError, match=next(iter(option))):
        LLM(model(), **option)


def test_closing_frees_the_memory_and_ends_the_threads(model, tmp_path):
    sizes = {"cache_memory": "8MiB", "host_cache_memory": "8MiB", "disk_cache": tmp_path}
    before = set(threading.enumerate())
    with LLM(model(), device="cpu", **sizes) as llm:
        llm.chat([say("user", "the river " * 30)], GREEDY, schema=CODE)
        worker = llm._engine.worker
        held = [weakref.ref(each) for each in (worker.model, worker.memory.bytes, *worker.mover.pools.values())]
        del worker
    assert not any(reference() is not None for reference in held)
    assert {thread for thread in threading.enumerate() if not thread.daemon} <= before
    llm.close()
    with pytest.raises(RequestError, match="closed"):
        llm.generate("a")


def test_max_tokens_is_lowered_to_the_room_that_is_left(llm):
    [reply] = llm.generate([[5] * 4093], SamplingParams(max_tokens=100, min_tokens=50))
    assert (len(reply.token_ids), reply.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        (say("assistant", [{"type": "output_text", "text": "yes"}]), say("assistant", "yes")),
        (say("assistant", [{"type": "thinking", "thinking": "so"}]), say("assistant", "", reasoning_content="so")),
        (say("assistant", None, refusal="no"), say("assistant", "no")),
        (say("assistant", [{"type": "refusal", "refusal": "no"}]), say("assistant", "no")),
        (say("assistant", ({"text": np.str_("yes")},)), say("assistant", "yes")),
        *[
            (say("assistant", "", tool_calls=(call("f", odd),)), say("assistant", "", tool_calls=[call("f", plain)]))
            for odd, plain in [('{"a": 1, "b', {"a": 1}), ({"a": (np.int64(1), np.arange(2))}, {"a": [1, [0, 1]]})]
        ],
    ],
)
def test_every_spelling_of_a_message_that_http_takes_gives_the_same_prompt(llm, odd, plain):
    chats = [[say("user", "a"), message, say("tool", "b")] for message in (odd, plain)]
    first, second = llm.chat(chats, SamplingParams(max_tokens=1))
    assert first.prompt_token_ids == second.prompt_token_ids


def test_a_tools_cache_control_is_not_shown_to_the_model(llm):
    marked = {"function": {"name": "f", "cache_control": {"type": "ephemeral"}}}
    [reply] = llm.chat([say("user", "a")], SamplingParams(max_tokens=1), tools=(marked,))
    assert "ephemeral" not in llm._intake.tokenizer.decode(reply.prompt_token_ids)


@pytest.mark.parametrize(("asked", "is_shown"), [(True, True), (False, False), (None, False)])
def test_the_progress_bar(llm, capsys, asked, is_shown):
    llm.generate(["a", "b"], GREEDY, use_tqdm=asked)
    assert ("0/2" in capsys.readouterr().err) == is_shown


@pytest.mark.parametrize(
    "bad",
    ["", [10**9], [1.5], ["a"], None, b"a", {}, {"prompt": "a", "text": "b"}, {"prompt_token_ids": "[5]"}, [5] * 5000],
)
def test_an_error_names_the_prompt_and_nothing_runs(llm, bad):
    before = llm.cache_stats()["prompt_tokens"]
    with pytest.raises(RequestError, match=r"^prompt 1: "):
        llm.generate(["a", bad, "b"])
    assert llm.cache_stats()["prompt_tokens"] == before


@pytest.mark.parametrize(
    "bad", ["a", [], ["a"], [say("robot", "a")], [say("user", 5)], [say("assistant", "", tool_calls=[call(5, "{}")])]]
)
def test_an_error_names_the_conversation(llm, bad):
    with pytest.raises(RequestError, match=r"^conversation 1: "):
        llm.chat([[say("user", "a")], bad], GREEDY)


@pytest.mark.parametrize(
    "use",
    [
        lambda llm: llm.generate(None),
        lambda llm: llm.generate([1, 2]),
        lambda llm: llm.generate("a", {"max_tokens": 1}),
        lambda llm: llm.generate("a", "greedy"),
        lambda llm: llm.generate("a", cache_salt=b"x"),
        lambda llm: llm.generate("a", GREEDY, sampling_params=GREEDY),
        lambda llm: llm.chat("a"),
        lambda llm: llm.chat([say("user", "a")], tools=[len]),
        lambda llm: llm.chat([say("user", "a")], tools=TOOLS, tool_choice=True),
        lambda llm: llm.chat([say("user", "a")], schema={"enum": {1}}),
        lambda llm: llm.chat([say("user", "a")], schema={"type": "nothing"}),
    ],
)
def test_wrong_arguments_are_request_errors(llm, use):
    with pytest.raises(RequestError):
        use(llm)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", "0"), ("max_tokens", 1.5), ("seed", "a"), ("n", 0), ("ignore_eos", "no")],
        *[("stop", 5), ("stop", [5]), ("stop_token_ids", 5), ("logit_bias", [1]), ("logit_bias", {"1": 1})],
    ],
)
def test_a_sampling_parameter_of_the_wrong_type_is_named(name, value):
    with pytest.raises(RequestError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name


def test_numpys_numbers_and_none_are_taken(llm):
    params = SamplingParams(temperature=np.float32(0), max_tokens=np.int64(8), top_k=None, stop=None, min_tokens=0.0)
    assert params == GREEDY
    assert llm.generate(np.array([[5, 6]]), params)[0].token_ids == llm.generate([[5, 6]], GREEDY)[0].token_ids


@pytest.mark.parametrize("name", ["dense", "published", "qwen3_moe"])
def test_every_spelling_of_yarn_gives_one_model_whose_cache_is_its_own(model, name):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 32768}
    spellings = [
        {"rope_scaling": yarn | {"type": "yarn"}},
        {"rope_parameters": yarn | {"rope_type": "yarn"}},
        {"text_config": {"rope_parameters": yarn | {"rope_type": "yarn"}}},
    ]
    plain, *others = (open_model(str(model(name)), overrides=overrides) for overrides in [{}, *spellings])
    [(limit, frequencies)] = {
        (spec.max_positions, table.frequencies) for spec in others for table in spec.ropes.values()
    }
    [unscaled] = plain.ropes.values()
    assert limit == 4 * 32768 and frequencies[-1] == pytest.approx(unscaled.frequencies[-1] / 4)
    assert open_model(str(model(name))).identity == plain.identity != others[0].identity


@pytest.mark.parametrize("overrides", [{"temprature": 1}, {"temperature": "hot"}, {"max_new_tokens": 0}])
def test_a_bad_generation_override_is_named(model, overrides):
    with pytest.raises(StartupError, match=next(iter(overrides))):
        override_generation(open_model(str(model())), overrides)


@pytest.mark.parametrize("key", ["max_position_embedings", "rope_scalling"])
def test_a_misspelt_override_is_refused(model, key):
    with pytest.raises(StartupError, match=f"hf_overrides has '{key}'.*did you mean"):
        open_model(str(model()), overrides={key: 1})
