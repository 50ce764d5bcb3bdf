"""Turns a conversation into the messages that chat templates expect, mending what they would refuse."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, takewhile

from warmstate.runtime.protocol.errors import RequestError
from warmstate.runtime.protocol.reply_format import ReplyFormat
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.text.conversation import ChatRequest, Message, Part, ToolCall
from warmstate.runtime.text.replies.arguments import to_python

ATTACHMENT_NOTE = "[An image or file was left out here, because you can only read text.]"
MAX_LABEL_CHARACTERS = 120
# As in "Attached media from tool result:". A label is dropped, so a text with any other word is left to the user.
_LABEL_WORDS = {
    *("tool", "tools", "call", "calls", "result", "results", "output", "outputs", "response", "attached", "returned"),
    *("media", "image", "images", "screenshot", "screenshots", "attachment", "attachments", "content", "s"),
    *("the", "this", "these", "here", "is", "are", "from", "by", "of", "for", "in", "above", "previous", "following"),
}


def before_reply(chat: ChatRequest) -> Sequence[Message]:
    """A chat's messages, without a reply that the client has begun."""
    has_begun = chat.continue_final_message and chat.messages[-1].role == "assistant"
    return chat.messages[:-1] if has_begun else chat.messages


def refuse_new_attachments(messages: Sequence[Message], can_see: bool = False) -> None:
    """Refuses what the model cannot read in the user message that is to be answered. Elsewhere it becomes a note."""
    unanswered = list(takewhile(lambda message: message.role != "assistant", reversed(messages)))
    if any(message.role == "tool" for message in unanswered):
        return  # chat completions has no place for a tool's image but a user message after its result
    newest = next((message for message in unanswered if message.role == "user"), None)
    for part in newest.parts if newest else ():
        if part.attachment and not (can_see and part.image):
            fault = f"the newest user message has a part of type {part.attachment!r}"
            takes = "reads text and images, but no video, audio, PDF or other file" if can_see else "is text only"
            raise RequestError(f"this server {takes}, and {fault}", "messages")


def newest_messages(messages: Sequence[Message]) -> set[int]:
    """The indices of what is to be answered: the last user message, or the tools' results that end the chat."""
    spoken = [i for i in reversed(range(len(messages))) if messages[i].role != "system"]
    if spoken and messages[spoken[0]].role == "user":
        return {spoken[0]}
    return set(takewhile(lambda i: messages[i].role == "tool", spoken))


def fold_carriers(messages: Sequence[Message]) -> list[Message]:
    """Moves the images of a user message that only carries a tool's into the result before it.

    Chat completions has no place for an image in a result, so agents add such a message. A template would take it
    for a new question, and rewrite the tool loop.
    """
    folded: list[Message] = []
    calls: Sequence[ToolCall] = ()
    for message in messages:
        calls = message.calls or calls
        if folded and folded[-1].role == "tool" and _is_carrier(message, calls):
            carried = [replace(part, text="") for part in message.parts]
            folded[-1] = replace(folded[-1], parts=[*folded[-1].parts, *carried])
        else:
            folded.append(message)
    return folded


def _is_carrier(message: Message, calls: Sequence[ToolCall]) -> bool:
    """Whether it has images, and no other text than labels which say that they come from one of these calls."""
    if message.role != "user" or not any(part.image for part in message.parts):
        return False
    labels = [part.text.strip() for part in message.parts]
    return all(not label or _is_label(label, calls) for label in labels)


def _is_label(text: str, calls: Sequence[ToolCall]) -> bool:
    if len(text) > MAX_LABEL_CHARACTERS or "?" in text or "tool" not in text.lower():
        return False
    return _words(text) - _LABEL_WORDS <= _words(" ".join(f"{call.name} {call.id}" for call in calls))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


def template_messages(
    messages: Sequence[Message], reply_format: ReplyFormat, *, takes_late_system: bool, needs_user: bool
) -> list[Json]:
    """Joins the leading system messages into one, and leaves a later one in its place.

    Moving a late system message up would change the whole prefix. If the template would refuse it,
    it passes as a user message or, inside a tool loop, as a tool result: a user message there would
    make the template rewrite the loop.
    """
    messages = results_in_call_order(messages)
    if reply_format.call_id:
        messages = _with_own_ids(messages, reply_format.call_id)
    plain = [_plain(message, reply_format) for message in messages]
    leading = list(takewhile(lambda message: message["role"] == "system", plain))
    preamble = [leading[0] | {"content": "\n\n".join(message["content"] for message in leading)}] if leading else []
    turns: list[Json] = []
    for message in plain[len(leading) :]:
        if message["role"] == "system" and not takes_late_system:
            in_tool_loop = turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]
            message["role"] = "tool" if in_tool_loop else "user"
        turns.append(message)
    if needs_user and not any(message["role"] == "user" for message in turns):
        turns.insert(0, {"role": "user", "content": ""})
    return preamble + turns


def written_out(message: Json, reply_format: ReplyFormat) -> Json:
    """Puts a reply's thinking and calls where its template finds them. For some, that is in the content."""
    reasoning, content = message.get("reasoning_content"), message["content"]
    if "tool_calls" in message and reply_format.can_call and not reply_format.prints_calls:
        content = _with_calls(content, [call["function"] for call in message["tool_calls"]], reply_format)
    if not reasoning:
        return message | {"content": content}
    if reply_format.can_think and not reply_format.prints_thinking:
        content = f"{reply_format.think.open}{reasoning}{reply_format.think.close}{content}"
    return message | {"content": content, "thinking": reasoning}  # only newer transformers fills in that name


def shape_of(message: Message, reply_format: ReplyFormat) -> tuple[object, ...]:
    """What a template may branch on: the role, and which of the fields are filled."""
    return message.role, *(key for key, value in _plain(message, reply_format).items() if value)


def results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Sorts each run of tool results. Few templates print call ids, so the model pairs them by position."""
    ordered: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool" and ordered:
            positions = {call.id: i for i, call in enumerate(ordered[-1].calls)}
            if all(result.call_id in positions for result in run):
                run.sort(key=lambda result: positions[result.call_id or ""])
        ordered += run
    return ordered


def _with_own_ids(messages: Sequence[Message], pattern: str) -> list[Message]:
    """Gives calls and results the ids that the model wrote, which count through the conversation.

    Where the client's ids do not tell which call a result answers, its position does.
    """
    numbers, renamed = count(), []
    by_id: dict[str | None, str] = {}
    by_position: Iterator[str] = iter(())
    for message in messages:
        if message.calls:
            calls = [replace(call, id=pattern.format(name=call.name, number=next(numbers))) for call in message.calls]
            by_id = {theirs.id: ours.id for theirs, ours in zip(message.calls, calls, strict=True)}
            by_id, by_position = by_id if len(by_id) == len(calls) else {}, (call.id for call in calls)
            message = replace(message, calls=calls)
        elif message.role == "tool":
            message = replace(message, call_id=by_id.get(message.call_id, next(by_position, message.call_id)))
        renamed.append(message)
    return renamed


def _with_calls(content: str, calls: Sequence[Json], reply_format: ReplyFormat) -> str:
    """For the templates that print none: some of LFM's, and Falcon-H1's."""
    opening, closing = reply_format.call
    if reply_format.call_style == "python_list":
        return f"{content}{opening}[{', '.join(_python_call(**call) for call in calls)}]{closing}"
    blocks = (f"{opening}\n{json.dumps(call, ensure_ascii=False)}\n{closing}" for call in calls)
    return "\n".join(filter(None, [content, *blocks]))


def _plain(message: Message, reply_format: ReplyFormat) -> Json:
    reasoning, content = message.reasoning, "".join(map(_text, message.parts))
    if message.role == "assistant" and not reasoning:
        reasoning, content = reply_format.split_thinking(content)
    optional = {
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_calls": [_call(call) for call in message.calls],
        "tool_call_id": message.call_id,
    }
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def _text(part: Part) -> str:
    return ATTACHMENT_NOTE if part.attachment else part.text


def _python_call(name: str, arguments: Json) -> str:
    return f"{name}({', '.join(f'{key}={to_python(value)}' for key, value in arguments.items())})"


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
