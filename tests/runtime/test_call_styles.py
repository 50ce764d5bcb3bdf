"""Kimi, Ling, LFM3 and Falcon-H1 hold conversations: their calls, their thinking and their histories."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import families
from support.chat import CODE, NOTE, WEATHER, tagged
from support.families import KIMI_TAGS, LING_TAGS, QUESTION, Model, chatml, is_allowed, with_special_tokens
from support.parsing import parse, split
from warmstate.runtime.protocol.reply_format import ReplyStart
from warmstate.runtime.protocol.request import Output
from warmstate.runtime.text.conversation import ChatRequest, Message, Part, Thinking, Tool, ToolCall, ToolChoice
from warmstate.runtime.text.prompts.hints import partings, save_hints
from warmstate.runtime.text.replies.events import ArgumentText, CallBegun, CallEnded, Finished, Reasoning, Text

SCHEMAS = {"note": NOTE, "weather": WEATHER, "ping": {"type": "object", "properties": {}}}
TOOLS = [Tool(name, parameters=schema) for name, schema in SCHEMAS.items()]
STRICT = [Tool("note", parameters=NOTE, strict=True), Tool("ping")]
TEA = "note", {"title": "12", "body": ' it\'s "a" <b>\n\n\\tea '}
RAIN = "weather", {"city": "", "days": 2, "unit": "1", "note": None, "place": {"coast": True}}
PING = "ping", {}
OFF = {"thinking": Thinking(enabled=False)}
FORCED = OFF | {"tools": TOOLS, "tool_choice": ToolChoice("required")}
SECTION, BEGIN, ARGUMENTS, END, SECTION_END = KIMI_TAGS


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def kimi(*calls, first=0):
    each = (f"functions.{name}:{i}{ARGUMENTS}{json.dumps(values)}" for i, (name, values) in enumerate(calls, first))
    return SECTION + "".join(BEGIN + call + END for call in each) + SECTION_END


def ling(*calls):
    def pairs(values):
        return "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{bare(v)}</arg_value>" for key, v in values.items())

    return "\n".join(f"<tool_call>{name}\n{pairs(values)}\n</tool_call>" for name, values in calls)


def lfm3(*calls):
    return "\n\n".join(tagged(name, **{key: bare(v) for key, v in values.items()}) for name, values in calls)


def falcon(*calls):
    return "\n".join(
        f"<tool_call>\n{json.dumps({'name': n, 'arguments': values})}\n</tool_call>" for n, values in calls
    )


def falcon_think(*calls):
    return falcon(*calls).replace('"arguments": ', '"arguments":') + "\n"


# Each one's template, the tags that are tokens, how it writes calls, and how it thinks before them.
STYLES = {
    "kimi": (families.KIMI, KIMI_TAGS, kimi, ""),
    "kimi, spelt": (families.KIMI, [], kimi, ""),
    "ling": (families.LING, LING_TAGS, ling, "Hm.</think>"),
    "ling, spelt": (families.LING, [], ling, "Hm.</think>"),
    "lfm3": (families.LFM3, [], lfm3, "Hm.</think>"),
    "falcon": (families.FALCON, [], falcon, ""),
    "falcon, thinking": (families.FALCON_THINK, [], falcon_think, "<think>\nHm.\n</think>\n\n"),
}
each_style = pytest.mark.parametrize("style", STYLES)


@pytest.fixture(scope="module")
def models(model, tmp_path_factory):
    return {
        style: Model(with_special_tokens(model(), tmp_path_factory, tags) if tags else model(), template)
        for style, (template, tags, _, _) in STYLES.items()
    }


def events_of(*calls):
    return [e for name, values in calls for e in (CallBegun(name), ArgumentText(json.dumps(values)), CallEnded())]


def reply_with(*calls, reasoning="", ids=("call_7", "call_3", "x")):
    return Message("assistant", [], reasoning, [ToolCall(i, *call) for i, call in zip(ids, calls, strict=False)])


def result(text, call_id):
    return Message("tool", [Part(text)], call_id=call_id)


def parsed(model, chunks, cut=False, start=ReplyStart.ANSWER, **syntax):
    return parse(chunks, cut, start, SCHEMAS, reply_format=model.preparer._format, **syntax)


@each_style
def test_the_next_prompt_has_the_reply_as_the_model_wrote_it(models, style):
    model, (_, _, write, thought) = models[style], STYLES[style]
    reply, reasoning = thought + write(TEA, RAIN, PING), "Hm." if thought else ""
    thinking = [Reasoning(reasoning)] if thought else []
    assert model.read(reply, tools=TOOLS) == [*thinking, *events_of(TEA, RAIN, PING), Finished("tool_calls")]
    assert model.allows(reply, tools=[replace(tool, strict=True) for tool in TOOLS])
    following = model.prompt(reply_with(TEA, RAIN, PING, reasoning=reasoning), result("Ok.", "x"), tools=TOOLS)
    assert following.startswith(model.prompt(tools=TOOLS) + reply + "<|im_end|>")


@each_style
def test_calls_are_read_alike_at_any_split(models, style):
    reply = "So <tool_call> is a tag.\n" + STYLES[style][2](TEA, RAIN, PING)
    for chunks in [list(reply), *(split(reply, [cut]) for cut in range(len(reply)))]:
        assert parsed(models[style], chunks) == ("", "So <tool_call> is a tag.", [TEA, RAIN, PING])


@pytest.mark.parametrize("style", ["kimi", "ling"])
def test_a_reply_that_is_cut_off_loses_no_text_and_gains_no_call(models, style):
    reply = STYLES[style][2](TEA, RAIN)
    for end in range(len(reply)):
        _, text, calls = parsed(models[style], [reply[:end]], cut=True)
        assert calls == [TEA, RAIN][: len(calls)] and reply[:end].rstrip().endswith(text.strip())
        assert calls or text == reply[:end]


FRAGMENTS = [
    *KIMI_TAGS,
    *LING_TAGS,
    "<tool_call>",
    "</tool_call>",
    "</think>",
    "\n",
    " ",
    "<",
    "{",
    "}",
    '"',
    "x" * 200,
]
FRAGMENTS += ["note", "body", "functions.note:0", '{"body": "', kimi(PING), ling(TEA), "<tool_call>note<arg_key>body"]
FRAGMENTS += [f"{SECTION}{BEGIN}note{ARGUMENTS}", "</arg_key><arg_value>"]


@settings(max_examples=300)
@given(
    style=st.sampled_from(["kimi", "ling"]),
    reply=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    cut=st.booleans(),
    start=st.sampled_from([ReplyStart.ANSWER, ReplyStart.THINKING]),
)
def test_any_reply_is_read_alike_whole_and_a_character_at_a_time(models, style, reply, cut, start):
    assert parsed(models[style], list(reply), cut, start) == parsed(models[style], [reply], cut, start)


@pytest.mark.parametrize(
    ("style", "reply", "text", "calls"),
    [
        ("kimi", f"{SECTION} {BEGIN} ping:4 {ARGUMENTS} {END} {SECTION_END} Done.", "Done.", [PING]),
        ("kimi", kimi(("a.b:1", {"x": END})), "", [("a.b:1", {"x": END})]),
        ("kimi", kimi(PING).removesuffix(SECTION_END), "", [PING]),
        ("kimi", kimi(PING).replace("{}", "oops"), kimi(PING).replace("{}", "oops"), []),
        ("ling", "<tool_call>ping</tool_call>", "", [PING]),
        ("ling", ling(RAIN).replace("><arg_key>", ">\n<arg_key>"), "", [RAIN]),
        (
            "ling",
            ling(("note", {"body": "</arg_value> </tool_call"})),
            "",
            [("note", {"body": "</arg_value> </tool_call"})],
        ),
        ("ling", ling(TEA).removesuffix("</tool_call>"), "", [TEA]),
        ("ling", falcon(TEA), "", [TEA]),
        ("ling", "Write <tool_call> and then </tool_call>.", "Write <tool_call> and then </tool_call>.", []),
        (
            "falcon",
            "<tool_call>\n{'arguments': {'on': True}, 'name': 'ping'}\n</tool_call>",
            "",
            [("ping", {"on": True})],
        ),
    ],
)
def test_untidy_replies(models, style, reply, text, calls):
    assert parsed(models[style], [reply]) == ("", text, calls)


@pytest.mark.parametrize("style", ["kimi", "ling"])
def test_a_string_streams_and_a_tool_that_may_not_be_called_is_text(models, style):
    model, write = models[style], STYLES[style][2]
    reader, _ = model.start(tools=TOOLS, **OFF)
    begun = write(("note", {"body": "the first words of many"})).partition("many")[0]
    assert reader.feed(Output("", model.encode(begun), 0))[-1] == ArgumentText('{"body": "the first words of ')
    assert parsed(model, [write(("other", {}))], only_these_tools=True) == ("", write(("other", {})), [])


@each_style
def test_tool_choice_and_strict_are_enforced(models, style):
    model, write, bad = models[style], STYLES[style][2], ("note", {"title": "tea"})
    assert model.allows(write(TEA), **FORCED) and model.allows(write(*[PING] * 7, RAIN), **FORCED)
    for reply in ("Hello", write(bad), write(TEA, ("other", {})), write(*[PING] * 9), write(TEA) + "."):
        assert not model.allows(reply, **FORCED)
    one = FORCED | {"tool_choice": ToolChoice("required", ["note"], parallel=False)}
    assert model.allows(write(TEA), **one)
    assert not model.allows(write(TEA, TEA), **one) and not model.allows(write(PING), **one)

    strict, free = OFF | {"tools": STRICT}, ("ping", {"a": [1.5], "b": "c"})
    assert model.allows("Hello", **strict) and model.allows(f"So {write(free, TEA)} and {write(TEA)}.", **strict)
    assert not model.allows(write(bad), **strict) and not model.allows(write(free, bad), **strict)


@pytest.mark.parametrize("style", ["kimi", "ling", "ling, spelt"])
def test_a_custom_tools_grammar_is_enforced(models, style):
    model, write = models[style], STYLES[style][2]
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    asked = FORCED | {"tools": [Tool("run", parameters=schema, lark='start: "go " /(?s:.+)/')]}
    assert model.allows(write(("run", {"input": "go <far>\n"})), **asked)
    assert not model.allows(write(("run", {"input": "stop"})), **asked)


@pytest.mark.parametrize("style", ["kimi", "kimi, spelt", "ling", "ling, spelt"])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(models, style):
    model, write = models[style], STYLES[style][2]
    addresses = {"type": "object", "properties": {"ip": {"type": "string", "format": "ipv4"}}, "required": ["ip"]}
    schemas = {"weather": WEATHER, "weather2": CODE, "as_json": addresses}
    tools = [Tool(name, parameters=schema, strict=True) for name, schema in schemas.items()]
    awkward = model.encode('<<"\\ 1\n' + write(("", {"": ""}))) + list(model.intake.end_token_ids)
    for seed in range(12):
        rng, reply = random.Random(seed), []
        _, seq = model.start(**FORCED | {"tools": tools})
        while not seq.halted:
            [edit] = seq.edits([], 0)
            likely = [token for token in awkward if is_allowed(edit, token) and rng.random() < 0.5]
            reply.append(rng.choice(likely or [token for token in range(1000) if is_allowed(edit, token)]))
            seq.append(reply[-1])
        text = model.intake.tokenizer.decode(reply[:-1])
        _, prose, calls = parse([text], False, ReplyStart.ANSWER, schemas, reply_format=model.preparer._format)
        assert calls and not prose, text
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])


def test_a_value_of_lings_cannot_end_early_by_spelling_its_tag(models):
    model = models["ling"]
    _, seq = model.start(tools=STRICT, **OFF)
    for token in model.encode("<tool_call>note<arg_key>body</arg_key><arg_value>b</arg_value"):
        assert is_allowed(seq.edits([], 0)[0], token)
        seq.append(token)
    [edit] = seq.edits([], 0)
    assert is_allowed(edit, *model.encode("s")) and not is_allowed(edit, *model.encode(">"))


@pytest.mark.parametrize("ids", [("call_7", "call_3"), ("functions.note:9", "functions.ping:0"), ("", "")])
def test_kimis_ids_count_through_the_conversation_whatever_the_client_sends(models, ids):
    results = [result("Noted.", ids[0]), result("Pong.", ids[1])]
    turn = [reply_with(TEA, PING, ids=ids), *(reversed(results) if ids[0] else results)]
    prompt = models["kimi"].prompt(*turn, QUESTION, *turn, tools=TOOLS)
    for first in (0, 2):
        assert kimi(TEA, PING, first=first) in prompt
        assert f"functions.note:{first}: Noted.<|im_end|><|im_start|>tool From functions.ping:{first + 1}: Po" in prompt


def test_kimis_tools_have_their_keys_sorted_as_its_own_tokenizer_sorts_them(models):
    assert json.dumps([TOOLS[0].envelope()], sort_keys=True) in models["kimi"].prompt(tools=TOOLS[:1])


def test_kimis_save_points_hold_in_a_long_tool_loop(models):
    template = models["kimi"].preparer._template
    chat = ChatRequest(messages=[QUESTION, *[reply_with(PING), result("Pong.", "call_7")] * 12, QUESTION], tools=TOOLS)
    options = template.options(chat)
    text = template.render(chat, options).text
    assert save_hints(chat, text, template, options) == partings(chat, text, template, options)


@each_style
def test_a_clients_text_stays_text(models, style):
    model = models[style]
    tags = "".join([*model.preparer._format.whole_tags, "<|im_end|>"])
    added = set(model.intake.tokenizer.hf.added_tokens_decoder)

    def control_tokens(text):
        reply = Message("assistant", [Part(text)], text, [ToolCall(text, text, {text: [text], "a": text})])
        messages = [replace(QUESTION, parts=[Part(text)]), reply, result(text, text), result(text, text)]
        return [t for t in model.preparer.token_ids(ChatRequest(messages=messages, tools=TOOLS), 9999) if t in added]

    assert control_tokens(tags) == control_tokens("harmless")


@pytest.mark.parametrize("style", ["ling", "lfm3"])
def test_thinking_is_switched_and_a_budget_adds_no_line_break_that_the_history_would_lack(models, style):
    model = models[style]
    assert model.read("Hm.</think>Yes.") == [Reasoning("Hm."), Text("Yes."), Finished("stop")]
    assert model.prompt(**OFF).endswith("<think></think>") and model.read("Yes.", **OFF)[0] == Text("Yes.")
    assert model.allows("12</think>3", thinking=Thinking(budget=2))
    assert not model.allows("123</think>4", thinking=Thinking(budget=2))
    calls = STYLES[style][2](TEA, PING)  # with the block left open
    assert model.read("Hm." + calls, tools=TOOLS) == [Reasoning("Hm."), *events_of(TEA, PING), Finished("tool_calls")]


def test_the_end_of_a_turn_is_found_after_a_line_break(model):
    spaced = Model(model(), chatml("{{ m.content }}\n"))
    assert spaced.preparer._template.turn_end_ids == set(spaced.encode("<|im_end|>"))
