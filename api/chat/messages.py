"""Messages as clients send them, made into what chat templates expect."""

from warmstate.api.schemas import Json, Message, Part, ToolCall
from warmstate.api.serving.guards import parse_json
from warmstate.runtime.errors import RequestError

MAX_MARKED_PARTS = 4  # as OpenAI's; each costs a rendering


def normalize(messages: list[Message], takes_late_system: bool) -> list[Json]:
    """A late system message stays in place, since moving it up would change the whole prefix.

    If the template would refuse it, it passes as a user message or, inside a tool loop, as a tool
    result: a user message there would make the template rewrite the loop.
    """
    plain: list[Json] = []
    for message in map(_plain, messages):
        if message["role"] == "system" and plain:
            if len(plain) == 1 and plain[0]["role"] == "system":
                plain[0]["content"] += "\n\n" + message["content"]
                continue
            if not takes_late_system:
                message["role"] = "tool" if plain[-1]["role"] == "tool" or "tool_calls" in plain[-1] else "user"
        plain.append(message)
    return plain


def departures(messages: list[Message], text: str) -> list[list[Message]]:
    """For each of the last parts with a cache breakpoint, the chat with `text` put in just after it."""
    marked = [
        (i, message.content, end)
        for i, message in enumerate(messages)
        if not isinstance(message.content, str)
        for end, part in enumerate(message.content, 1)
        if part.prompt_cache_breakpoint is not None
    ]
    chats = []
    for i, parts, end in marked[-MAX_MARKED_PARTS:]:
        changed = messages[i].model_copy(update={"content": [*parts[:end], Part(text=text)]})
        chats.append([*messages[:i], changed, *messages[i + 1 :]])
    return chats


def _plain(message: Message) -> Json:
    content = message.content or message.refusal
    if not isinstance(content, str):
        if other := next((part.type for part in content if part.type not in ("text", "refusal")), None):
            raise RequestError(f"this server is text only, and a message has a part of type {other!r}", "messages")
        content = "".join(part.text + part.refusal for part in content)
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def _call(call: ToolCall) -> Json:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments.strip() or "{}")
        except ValueError as error:
            raise RequestError(f"a tool call's arguments are not valid JSON: {error}", "messages") from None
    if not isinstance(arguments, dict):
        raise RequestError("a tool call's arguments must be a JSON object", "messages")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
