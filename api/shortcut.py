"""Streams plain text the moment that it arrives. Most of a reply is that, and takes no other path."""

import uuid

from pydantic_core import to_json

from warmstate.actors.subscription import Subscription
from warmstate.api.dialects.responder import Responder, Update
from warmstate.api.monitoring.stopwatch import Stopwatch
from warmstate.api.serving.events import EventStream
from warmstate.runtime.chat.parser import TextKind
from warmstate.runtime.chat.reply import ReplyReader
from warmstate.runtime.request import Output

BLANK = uuid.uuid4().hex  # stands for the text in an event's form


class Shortcut:
    """Sends the same bytes as `Generation` would, from the dispatcher's own call."""

    def __init__(
        self,
        unfinished: dict[str, tuple[int, ReplyReader]],
        subscription: Subscription,
        responder: Responder,
        stopwatch: Stopwatch,
        stream: EventStream,
    ) -> None:
        self._unfinished = unfinished
        self._ranks = subscription.ranks
        self._responder = responder
        self._stopwatch = stopwatch
        self._stream = stream
        self._forms: dict[tuple[int, TextKind], list[bytes]] = {}  # by choice and kind, split at the blanks

    def take(self, output: Output, at: float) -> bool:
        """Returns False, having done nothing, if the output needs the whole path."""
        choice, reader = self._unfinished[output.request_id]
        plain = self._stream.is_ready() and reader.feed_plain(output)
        if not plain:
            return False
        kind, text = plain
        self._stopwatch.lap(reader.request, output, self._ranks[output.request_id], at)
        form = self._forms.get((choice, kind))
        if form is None:
            update = Update(choice, reader.request, output, [kind(BLANK)], is_first=False)
            events = self._stream.encode(self._responder.update(update))
            form = self._forms[choice, kind] = events.split(to_json(BLANK))
        self._stream.write_now(to_json(text, ensure_ascii=True).join(form), at)
        return True
