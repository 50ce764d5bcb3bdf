"""Small templates and vocabularies with other families' habits, and a model with no weights to try them on."""

import json
import math
import shutil

from benchmarks.synthetic import CHATML, write_tokenizer
from support.chat import intake_for
from warmstate.runtime.protocol.grammar import Grammar, load_tokenizer
from warmstate.runtime.protocol.request import Output, SamplingParams
from warmstate.runtime.protocol.step import Join
from warmstate.runtime.text.conversation import ChatRequest, Message, Part
from warmstate.runtime.text.grammars.writer import write_grammar
from warmstate.runtime.text.preparer import Preparer
from warmstate.runtime.text.prompts.template import ChatTemplate
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.running import RunningSequence

QUESTION = Message("user", [Part("Do it.")])


def chatml(body, opening=""):
    """A template that lists the tools, prints each message `m` by `body`, and starts a reply with `opening`."""
    return (
        "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }} " + body + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant " + opening + "{% endif %}"
    )


LFM = chatml("{{ m.content }}")  # it prints no calls
LFM_THINK = chatml("{{ m.content if keep_past_thinking or loop.revindex < 3 else m.content.split('</think>')[-1] }}")
_OLMO_TURN = (
    "{{ m.content }}{% if m.tool_calls %}<function_calls>{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}"
    "{% endfor %}){{ '' if loop.last else '\\n' }}{% endfor %}</function_calls>{% endif %}"
)
OLMO, OLMO_THINK = chatml(_OLMO_TURN), chatml(_OLMO_TURN, "<think>")


def _each_call(spelling, between=""):
    return "{% for c in m.tool_calls or [] %}" + spelling + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"


def _each_argument(spelling):
    bare = spelling.replace("VALUE", "{{ value if value is string else value | tojson }}")
    return "{% for key, value in c.function.arguments.items() %}" + bare + "{% endfor %}"


_THOUGHT = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
_THINK_SWITCH = "<think>{{ '</think>' if enable_thinking is false else '' }}"
KIMI_TAGS = [f"<|tool_{name}|>" for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end")]
KIMI_TAGS.append("<|tool_calls_section_end|>")
KIMI = chatml(
    "{% if m.role == 'tool' %}From {{ m.tool_call_id }}: {% endif %}{{ m.content }}{% if m.tool_calls %}"
    + KIMI_TAGS[0]
    + _each_call(KIMI_TAGS[1] + "{{ c.id }}" + KIMI_TAGS[2] + "{{ c.function.arguments | tojson }}" + KIMI_TAGS[3])
    + KIMI_TAGS[4]
    + "{% endif %}"
)
LING_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_PAIRS = _each_argument("<arg_key>{{ key }}</arg_key>\n<arg_value>VALUE</arg_value>")
LING = chatml(
    _THOUGHT + _each_call("<tool_call>{{ c.function.name }}\n" + _PAIRS + "{{ '\n' }}</tool_call>", "\n"), _THINK_SWITCH
)
_PARAMETERS = _each_argument("<parameter={{ key }}>\nVALUE\n</parameter>\n")
_TAGGED = "<tool_call>\n<function={{ c.function.name }}>\n" + _PARAMETERS + "</function>\n</tool_call>"
LFM3 = chatml(_THOUGHT + _each_call(_TAGGED, "\n\n"), _THINK_SWITCH)
# One describes calls and prints none. The other prints them only if there are tools.
FALCON = "{% if tools %}Call so: <tool_call>\n{'arguments': <dict>, 'name': <name>}\n</tool_call>{% endif %}" + LFM
_TIGHT_JSON = '{"name": "{{ c.function.name }}", "arguments":{{ c.function.arguments | tojson }}}'
FALCON_THINK = chatml(
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% if tools %}" + _each_call("<tool_call>\n" + _TIGHT_JSON + "\n</tool_call>\n") + "{% endif %}"
)


def lfm(folder, tmp_path_factory):
    """A copy of a model, whose call tags are LFM's special tokens."""
    names = {"<tool_call>": "<|tool_call_start|>", "</tool_call>": "<|tool_call_end|>"}
    folder, tokenizer = _renamed(folder, tmp_path_factory, names)
    for token in tokenizer["added_tokens"]:
        token["special"] |= token["content"] in names.values()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def olmo(folder, tmp_path_factory):
    """A copy of a model with Olmo's call tags. Think tags are ordinary tokens, which merge with their neighbours."""
    merges = [["<", "/"], [".", "</"], [">", "{"], [">", "</"], ["t", "h"], ["th", "i"], ["thi", "n"], ["thin", "k"]]
    names = {"<tool_call>": "<function_calls>", "</tool_call>": "</function_calls>"}
    names |= {"<think>": "<spare>", "</think>": "</spare>"}
    names |= {f"Ġw{999 - i}": piece for i, piece in enumerate([">Ċ", *map("".join, merges)])}
    folder, tokenizer = _renamed(folder, tmp_path_factory, names)
    tokenizer["model"]["merges"] += [*merges, [">", "Ċ"]]
    tokenizer["pre_tokenizer"]["use_regex"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def _renamed(folder, tmp_path_factory, names):
    folder = shutil.copytree(folder, tmp_path_factory.mktemp("family") / "model")
    text = (folder / "tokenizer.json").read_text()
    for old, new in names.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    return folder, json.loads(text)


class Model:
    """The API's side and the worker's side of a model, with no weights between them."""

    def __init__(self, folder, template, **settings):
        self.intake = intake_for(folder)
        self.preparer = Preparer(self.intake, ChatTemplate(self.intake.tokenizer, template, **settings))
        self._grammars = GrammarCompiler(self.intake.spec)

    def encode(self, text):
        return self.intake.tokenizer.encode(text, 9999, False).ids

    def prompt(self, *messages, **fields):
        ids = self.preparer.token_ids(ChatRequest(messages=[QUESTION, *messages], **fields), 9999)
        return self.intake.tokenizer.decode(ids)

    def start(self, **fields):
        """Gives the reader of a reply, and the worker's state of it."""
        prompt, grammar = self.preparer.chat_prompt(ChatRequest(messages=[QUESTION], **fields)), None
        if prompt.grammar:
            text = write_grammar(prompt.grammar, load_tokenizer(self.intake.vocabulary))
            grammar = Grammar(text, self.intake.end_token_ids)
        [reader] = prompt.readers(SamplingParams(max_tokens=999), grammar)
        request, ids = reader.request, prompt.tokens.ids
        join = Join(0, request.params, 0, request.stop_ids, grammar, ids, len(ids), 9999, request.think_block)
        return reader, RunningSequence(join, self._grammars)

    def allows(self, reply, **fields):
        _, seq = self.start(**fields)
        for token in [*self.encode(reply), *self.intake.tokenizer.eos_token_ids]:
            edit = seq.edits([], 0)[0]
            if not is_allowed(edit, token) or (edit.biases or {}).get(token) == -math.inf:
                return False
            seq.append(token)
        return True

    def read(self, reply, **fields):
        reader, _ = self.start(**fields)
        return reader.feed(Output("", self.encode(reply), 0, finish_reason="stop"))


def is_allowed(edit, token):
    return not edit.mask or bool(int.from_bytes(edit.mask, "little") >> token & 1)


def with_special_tokens(folder, tmp_path_factory, tags):
    """A copy of a model, in which each of these tags is a special token."""
    folder = shutil.copytree(folder, tmp_path_factory.mktemp("family") / "model")
    write_tokenizer(folder, 1000, CHATML, tags)
    return folder
