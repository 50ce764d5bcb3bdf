"""A client that sends requests in the shape of Claude Code's, with texts of our own."""

import copy
import uuid

from support.chat import say, tagged, words

MARK = {"cache_control": {"type": "ephemeral"}}
TEXT = {"type": "string"}


def tool(name, *parameters, **fields):
    schema = {"type": "object", "properties": dict.fromkeys(parameters, TEXT), "required": list(parameters)}
    return {"name": name, "description": words(120), "input_schema": schema, **fields}


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def reminder():
    return text(f"<system-reminder>\n{words(80)}\n</system-reminder>\n")


def thought(then):
    return f"{words(60)}\n</think>\n\n{then}"


TOOLS = [tool("Bash", "command", "description"), tool("Read", "path"), tool("ToolSearch", "query")]
DEFERRED = tool("Fetch", "url", "depth", defer_loading=True)
SYSTEM = [text(words(20), **MARK), text(words(400), **MARK)]
REMINDERS, LATE_RULE = [reminder(), reminder()], words(50)
SCRIPT = {
    "TASK-A": thought(tagged("Bash", description="List the files", command="ls")),  # not in the schema's order
    "RAN-Bash": thought(f"Now the picture.\n\n{tagged('Read', path='a.png')}"),
    "RAN-Read": thought("There is one picture."),
    "TASK-B": thought(tagged("ToolSearch", query="fetch")),
    '"name": "Fetch"': thought(tagged("Fetch", url="page", depth="2")),
    "RAN-Fetch": thought("It is fetched."),
}


class Session:
    def __init__(self, server):
        self._server = server
        self._billing = text(f"x-anthropic-billing-header: session={uuid.uuid4()};")
        self._tools = list(TOOLS)
        self._messages = []
        self.calls = []

    def ask(self, task):
        """Runs one user turn to its end, and returns the answer."""
        if self._messages:
            self._messages.append(say("user", task))
        else:
            self._messages += [say("user", [*REMINDERS, text(task)]), say("system", LATE_RULE)]
        while (blocks := self._send())[-1]["type"] == "tool_use":
            self._messages.append(say("user", self._run(blocks[-1])))
        return blocks[-1]["text"]

    def _send(self):
        *earlier, last = copy.deepcopy(self._messages)
        if isinstance(last["content"], str):
            last["content"] = [text(last["content"])]
        last["content"][-1] |= MARK
        with self._server.anthropic.beta.messages.stream(
            model=self._server.openai.models.list().data[0].id,
            max_tokens=32000,
            system=[self._billing, *SYSTEM],
            messages=[*earlier, last],
            tools=self._tools,
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": self._billing["text"]},
        ) as stream:
            blocks = [block.model_dump(exclude_none=True) for block in stream.get_final_message().content]
        self._messages.append(say("assistant", blocks))
        return blocks

    def _run(self, use):
        name = use["name"]
        [schema] = [known["input_schema"] for known in self._tools if known["name"] == name]
        use["input"] = {key: use["input"][key] for key in schema["properties"]}
        self.calls.append((name, use["input"]))
        content = [text(f"RAN-{name} {words(90)}")]
        if name == "Read":
            content.append({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}})
        if name == "ToolSearch":
            self._tools.insert(1, DEFERRED)
            content = [{"type": "tool_reference", "tool_name": DEFERRED["name"]}]
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": content}
        return [result, reminder()] if name == "Bash" else [result]


def replay(server):
    """Two user turns with a tool search, then a new session. Returns the first session."""
    server.script(SCRIPT)
    session = Session(server)
    assert session.ask(f"TASK-A {words(30)}") == "There is one picture."
    assert session.ask(f"TASK-B {words(30)}") == "It is fetched."
    assert Session(server).ask(f"Again: TASK-A {words(30)}") == "There is one picture."
    return session
