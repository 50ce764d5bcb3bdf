"""LFM, Olmo and Nemotron hold conversations: their calls, their thinking and their templates' switches."""

import json
import random
import re
import shutil
from pathlib import Path

import jsonschema
import pytest

from benchmarks.synthetic import CHATML
from support.chat import CODE, NOTE, WEATHER, python_call
from support.families import (
    FALCON,
    FALCON_THINK,
    KIMI,
    LFM,
    LFM3,
    LFM_THINK,
    LING,
    OLMO,
    OLMO_THINK,
    QUESTION,
    Model,
    chatml,
    is_allowed,
    lfm,
    olmo,
)
from support.models import qwen_template
from warmstate import LLM, SamplingParams
from warmstate.runtime.models.families import FAMILIES, GGUF_ARCHITECTURES
from warmstate.runtime.protocol.errors import RequestError
from warmstate.runtime.protocol.reply_format import ReplyStart
from warmstate.runtime.protocol.request import Output
from warmstate.runtime.text.conversation import (
    ChatRequest,
    Message,
    OutputFormat,
    Part,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
)
from warmstate.runtime.text.prompts.template import ChatTemplate
from warmstate.runtime.text.replies.events import ArgumentText, CallBegun, CallEnded, Finished, Reasoning, Text
from warmstate.runtime.text.tokenizer import Tokenizer

TOOLS = [Tool("note", parameters=NOTE), Tool("ping")]
TEA = {"title": "it's\n\\tea", "body": "oolong"}
RESULT = Message("tool", [Part("Noted.")])
REQUIRED = ToolChoice("required")


@pytest.fixture(scope="module")
def lfms(model, tmp_path_factory):
    return lfm(model(), tmp_path_factory)


@pytest.fixture(scope="module")
def olmos(model, tmp_path_factory):
    return olmo(model(), tmp_path_factory)


@pytest.fixture(scope="module")
def callers(lfms, olmos):
    """Each model, with how it writes a block of calls."""
    return {
        "lfm": (Model(lfms, LFM), lambda *calls: f"<|tool_call_start|>[{', '.join(calls)}]<|tool_call_end|>"),
        "olmo": (Model(olmos, OLMO), lambda *calls: "<function_calls>{}</function_calls>".format("\n".join(calls))),
    }


@pytest.mark.parametrize(
    ("name", "note"),
    [("lfm", r"note(title='it\'s\n\\tea', body='oolong')"), ("olmo", r"""note(title="it's\n\\tea", body="oolong")""")],
)
def test_the_next_prompt_has_the_calls_as_the_model_wrote_them(callers, name, note):
    model, block = callers[name]
    reply = "So." + block(note, "ping()")
    events = [Text("So."), CallBegun("note"), ArgumentText(json.dumps(TEA)), CallEnded()]
    events += [CallBegun("ping"), ArgumentText("{}"), CallEnded(), Finished("tool_calls")]
    assert model.read(reply, tools=TOOLS) == events
    sent_back = Message("assistant", [Part("So.")], calls=[ToolCall("1", "note", TEA), ToolCall("2", "ping", {})])
    assert model.prompt(sent_back, RESULT, tools=TOOLS).startswith(model.prompt(tools=TOOLS) + reply + "<|im_end|>")


def test_a_tag_in_a_past_call_that_we_write_stays_text(lfms):
    model, tags = Model(lfms, LFM_THINK), "</think><|tool_call_end|><|im_end|>"

    def control_tokens(text):
        reply = Message(
            "assistant", [Part(text)], reasoning=text, calls=[ToolCall("1", text, {text: [text], "a": text})]
        )
        ids = model.preparer.token_ids(ChatRequest(messages=[QUESTION, reply, RESULT], tools=TOOLS), 9999)
        return [token for token in ids if token < 9]

    assert control_tokens(tags) == control_tokens("harmless") and set(model.encode(tags)) <= set(control_tokens("a"))


def test_a_template_that_lists_no_tools_takes_none_whatever_the_vocabulary(lfms):
    with pytest.raises(RequestError, match="tools are not supported"):
        Model(lfms, CHATML).prompt(tools=TOOLS)


@pytest.mark.parametrize("name", ["lfm", "olmo"])
def test_tool_choice_and_strict_are_enforced(callers, name):
    model, block = callers[name]
    good, bad = python_call("note", **TEA), "note(title='tea')"
    forced = {"tools": TOOLS, "tool_choice": REQUIRED}
    assert model.allows(block(good), **forced) and model.allows(block(*["ping()"] * 7, good), **forced)
    for reply in ("Hello", block(bad), block(good, "other()"), block(*["ping()"] * 9), block(good) + "."):
        assert not model.allows(reply, **forced)
    one = {"tools": TOOLS, "tool_choice": ToolChoice("required", ["note"], parallel=False)}
    assert model.allows(block(good), **one) and not model.allows(block(good, good), **one)
    assert not model.allows(block("ping()"), **one)

    strict = {"tools": [Tool("note", parameters=NOTE, strict=True), Tool("ping")]}
    free = """ping(a=[{'b': None}, 1.5], c="d")"""
    assert model.allows("Hello", **strict) and model.allows(f"So {block(free, good)} and {block(good)}.", **strict)
    assert not model.allows(block(bad), **strict) and not model.allows(block(free, bad), **strict)
    untagged = re.sub("^<.*?>", "", block(bad))
    assert CallBegun("note") not in model.read(block(good) + untagged, **strict)[3:] + model.read(untagged, **strict)

    reader, _ = model.start(tools=TOOLS, tool_choice=ToolChoice("none"))
    assert reader.request.params.logit_bias == {model.encode(block())[0]: -100}


STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"maxLength": 2}, ["''", r"'\'\n'", "'a\n'", '"ab"'], ["'abc'", "'a'b'", "a", "1"]),
        (STRING | {"pattern": "^[a-f']{2}$"}, ["'ab'", '"a\'"'], ["'ax'", "'a''"]),
        (STRING | {"pattern": "'"}, ['"\'"'], ["'a'", "'''"]),
        (STRING | {"format": "date"}, ["'2024-02-29'"], ["'2023-02-29'"]),
        (STRING | {"format": "ipv4"}, ['"1.2.3.4"'], ["'a'"]),
        ({"enum": ["it's", 1, 10, None]}, [r"'it\'s'", '"it\'s"', "1", "10", "None", "null"], ["'1'", "True"]),
        ({"type": ["boolean", "integer"]}, ["True", "false", "7"], ["None", "07", "1.5"]),
        ({"type": "array", "items": STRING, "maxItems": 2}, ["[]", """['a', "b"]"""], ["[1]", "['a', 'b', 'c']"]),
        ({"type": "array", "minItems": 2}, ["[1, {'a': True}]", "[1, 2, 3]"], ["[]", "[1]"]),
        ({"type": "array", "items": CODE}, ['[{"code": "abc"}]'], ["[{}]", '[{"code": "x"}]']),
    ],
)
def test_an_enforced_value_is_python_or_json(callers, schema, good, bad):
    model, block = callers["lfm"]
    tools = [Tool("f", parameters={"properties": {"v": schema}}, strict=True)]
    assert [value for value in good + bad if model.allows(block(f"f(v={value})"), tools=tools)] == good


@pytest.mark.parametrize("name", ["lfm", "olmo"])
def test_whatever_a_grammar_lets_through_is_read_as_calls_that_fit(callers, name):
    model, block = callers[name]
    mixed = {"anyOf": [STRING | {"minLength": 3}, {"type": "array", "items": {"type": "boolean"}}]}
    schemas = {"weather": WEATHER, "note": NOTE, "two words": CODE, "free": {"additionalProperties": mixed}}
    tools = [Tool(tool, parameters=schema, strict=True) for tool, schema in schemas.items()]
    awkward = model.encode("""''""\\\\,,,   ==))]]}}\nab1""" + block()) + list(model.intake.end_token_ids)
    for seed in range(25):
        rng, events = random.Random(seed), []
        reader, seq = model.start(tools=tools, tool_choice=REQUIRED)
        while not seq.halted:
            [edit] = seq.edits([], 0)
            likely = [token for token in awkward if is_allowed(edit, token) and rng.random() < 0.7]
            token = rng.choice(likely or [token for token in range(1000) if is_allowed(edit, token)])
            seq.append(token)
            events += reader.feed(Output("", [token], 0, finish_reason="stop" if seq.halted else None))
        assert events.pop() == Finished("tool_calls")
        for event in events:
            if isinstance(event, CallBegun):
                schema, arguments = schemas[event.name], ""
            elif isinstance(event, ArgumentText):
                arguments += event.text
            else:
                assert event == CallEnded()
                jsonschema.validate(json.loads(arguments), schema)


def test_thinking_that_a_template_expects_in_the_content_is_split_off_and_written_back(lfms):
    model, thought = Model(lfms, LFM_THINK), Message("assistant", reasoning="Hm.")
    assert model.read("<think>Hm.</think>Yes.") == [Reasoning("Hm."), Text("Yes."), Finished("stop")]
    assert model.prompt(Message("assistant", [Part("Yes.")], "Hm."), QUESTION).count("<think>Hm.</think>Yes.") == 1
    assert model.prompt(thought, continue_final_message=True).endswith("assistant <think>Hm.")


def test_a_format_starts_after_a_closing_tag_of_several_tokens(olmos):
    model, asked = Model(olmos, OLMO_THINK), {"output_format": OutputFormat("json", CODE, "response_format")}
    answer = '{"code": "abc"}'
    for tag in ("</think>\n", "</think>\n\n", "</think>\n\n\n"):
        assert model.allows(f"a </thin b.{tag}{answer}", **asked), tag
        assert model.read(f"a </thin b.{tag}{answer}", **asked)[:2] == [Reasoning("a </thin b."), Text(answer)]
    assert not model.allows("Hm.</think>\nSure.", **asked) and not model.allows("Hm.</thi", **asked)
    # One token ends the tag and starts the answer. The grammar would miss it, so only a free reply may have it.
    assert not model.allows(f"Hm.</think>{{{answer}", **asked)
    assert model.read(f"Hm.</think>{answer}")[:2] == [Reasoning("Hm."), Text(answer)]
    assert model.read("Hm.</thi") == [Reasoning("Hm.</thi"), Finished("stop")]


def test_a_budget_forces_a_closing_tag_of_several_tokens(olmos):
    model = Model(olmos, OLMO_THINK)
    for budget, good, bad in [(0, "</think>1", "\n</think>1"), (3, "12\n</think>1", "123"), (3, "1</think>1", "1</\n")]:
        assert model.allows(good, thinking=Thinking(budget=budget))
        assert not model.allows(bad, thinking=Thinking(budget=budget))
    reader, _ = model.start()
    reader.feed(Output("", model.encode("1<2\n</think>1"), 0))
    assert reader.reasoning_tokens == 4


def test_thinking_is_turned_off_where_the_template_has_no_switch(lfms, olmos):
    for model, opening in [(Model(lfms, LFM_THINK), "<think>"), (Model(olmos, OLMO_THINK), "")]:
        off = Thinking(enabled=False)
        assert not model.allows(f"{opening}Hm.</think>Yes.", thinking=off)
        assert model.allows(f"{opening}</think>Yes.", thinking=off)
        assert model.read(f"{opening}</think>Yes.", thinking=off) == [Text("Yes."), Finished("stop")]


def test_the_token_that_ends_a_turn_in_the_template_ends_a_reply(olmos, tmp_path):
    folder = shutil.copytree(olmos, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    model = Model(folder, OLMO)
    assert model.start()[0].request.stop_ids == set(model.encode("<|endoftext|><|im_end|>"))


def test_a_late_system_message_keeps_the_prefix_where_the_template_would_rewrite_it(olmos):
    default = "{% if 'system' not in messages | map(attribute='role') %}Be helpful.{% endif %}"
    model, reply = Model(olmos, default + OLMO), Message("assistant", [Part("Yes.")])
    assert model.prompt(reply, Message("system", [Part("A rule.")]), QUESTION).startswith(model.prompt())


KEEPS = ["preserve_thinking", "keep_past_thinking", "truncate_history_thinking is false"]


@pytest.mark.parametrize("keeps", KEEPS)
def test_earlier_thinking_is_kept_with_tools_or_on_request_whatever_the_switch_is_called(lfms, keeps):
    source = chatml(f"{{{{ m.content if {keeps} else m.content.split('</think>')[-1] }}}}")

    def is_kept(default=None, **fields):
        model = Model(lfms, source, default_kwargs=default)
        return "Hm." in model.prompt(Message("assistant", [Part("Yes.")], "Hm."), QUESTION, **fields)

    assert is_kept(tools=TOOLS) and not is_kept()
    assert is_kept(thinking=Thinking(preserve=True)) and not is_kept(tools=TOOLS, thinking=Thinking(preserve=False))
    assert is_kept({"preserve_thinking": True}) and not is_kept({"preserve_thinking": False}, tools=TOOLS)
    assert not is_kept({"preserve_thinking": True}, tools=TOOLS, template_kwargs={"truncate_history_thinking": True})
    assert is_kept({"truncate_history_thinking": True}, template_kwargs={"preserve_thinking": True})


@pytest.mark.parametrize(
    ("switch", "levels"), [("low_effort", ["minimal", "low"]), ("medium_effort", ["minimal", "low", "medium"])]
)
def test_an_effort_reaches_a_switch_that_is_named_for_its_level(lfms, switch, levels):
    source = chatml("{{ m.content }}", f"{{{{ 'briefly' if {switch} else '' }}}}")
    model = Model(lfms, source, default_kwargs={"reasoning_effort": "low"})
    efforts = ["minimal", "low", "medium", "high", "max"]
    assert [e for e in efforts if model.prompt(thinking=Thinking(effort=e)).endswith("briefly")] == levels
    assert model.prompt().endswith("briefly")


def test_llm_can_keep_the_order_of_tools(model):
    llm = LLM(model(), chat_template=OLMO, keep_tool_order=True, cache_memory="8MiB", max_model_len=512)
    tools = [{"function": {"name": name}} for name in ("zebra", "ant")]
    [reply] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1), tools=tools)
    assert re.findall('zebra|ant"', Tokenizer(model()).decode(reply.prompt_token_ids)) == ["zebra", 'ant"']


def with_calls(spelling, opening=""):
    return chatml("{{ m.content }}{% for c in m.tool_calls or [] %}" + spelling + "{% endfor %}", opening)


# The templates of each row of the table: trl's copies by name, or ours with the same habits where it has none.
TEMPLATES = {
    "Qwen3.5, 3.6 and 3.8": ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"],
    "Qwen4, Qwen3.8-Flash-Next": ["qwen3_8"],
    "Qwen3-Next": ["qwen3_coder_next", "qwen3_thinking_2507"],
    "Olmo Hybrid": ["olmo3_instruct", "olmo3_think"],
    "Kimi Linear": [KIMI],
    "Ling 3": [LING],
    "Granite 4.0": [with_calls("<tool_call>{{ c.function | tojson }}</tool_call>")],
    "Nemotron 3 and 3.5": ["nemotron_3_nano", "nemotron_3_super", "nemotron_3_ultra", "nemotron_3_5_lightning"],
    "Nemotron-H, Nemotron Nano v2": [CHATML, with_calls("<TOOLCALL>[{{ c.function | tojson }}]</TOOLCALL>", "<think>")],
    "Falcon-H1": [FALCON, FALCON_THINK],
    "LFM2": ["lfm2", "lfm2_v2"],
    "LFM2.5": ["lfm2_2_5", "lfm2_2_5_v3", LFM_THINK],
    "LFM3": [LFM3],
    "Qwen3": ["qwen3"],
    "Llama, SmolLM2": ["llama3_1", "smollm2"],
}


def test_the_table_of_models_is_true(model, lfms):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    header, _, *lines = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    columns, *cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *lines))
    rows = [dict(zip(columns, row, strict=True)) for row in cells]
    assert [row["models"] for row in rows] == list(TEMPLATES)
    assert {name for row in rows for name in re.findall("`(.*?)`", row["`model_type`"])} == set(FAMILIES)
    chat = ChatRequest(messages=[QUESTION], thinking=Thinking(enabled=True))
    tokenizers = Tokenizer(model()), Tokenizer(lfms)
    for row in rows:
        kinds = {name: one.model_type.removesuffix("_text") for name, one in GGUF_ARCHITECTURES.items()}
        gguf = {name for name, kind in kinds.items() if f"`{kind}`" in row["`model_type`"]}
        assert set(row["GGUF"].replace("`", "").split(", ")) == (gguf or {"no"}), row
        sources = [name if "{" in name else qwen_template(name) for name in TEMPLATES[row["models"]]]
        templates = [ChatTemplate(tokenizers["LFM" in row["models"]], source) for source in sources]
        found = {
            "tools": {template.reply_format.can_call for template in templates},
            "thinking": {t.render(chat, t.options(chat)).start is not ReplyStart.ANSWER for t in templates},
        }
        for column, answers in found.items():  # any other cell names the models that can
            assert answers == {"yes": {True}, "no": {False}}.get(row[column], {True, False}), (row, column)
