"""Remembers the order in which the model wrote each call's arguments.

Anthropic's API carries arguments as an object, and clients send it back with its keys in another
order. Rendered in that order, the history would miss the checkpoint at the end of the reply.
"""

from threading import Lock

from cachetools import LRUCache

from warmstate.runtime.json_types import Json

MAX_BYTES = 32 << 20
STRING_BYTES = 100  # what a string takes in the cache besides its characters


class ArgumentOrders:
    """Forgetting a call changes no meaning, and costs its conversation one miss if the client reorders."""

    def __init__(self) -> None:
        self._orders = LRUCache[str, tuple[str, ...]](MAX_BYTES, _size)
        self._lock = Lock()

    def remember(self, call_id: str, arguments: Json) -> None:
        keys = tuple(arguments)
        if len(keys) > 1 and _size(keys) <= MAX_BYTES:
            with self._lock:
                self._orders[call_id] = keys

    def restore(self, call_id: str, arguments: Json) -> Json:
        """Puts first the keys that the model wrote, in its order."""
        with self._lock:
            keys = self._orders.get(call_id, ())
        return {key: arguments[key] for key in keys if key in arguments} | arguments


def _size(keys: tuple[str, ...]) -> int:
    return sum(map(len, keys)) + STRING_BYTES * (len(keys) + 2)
