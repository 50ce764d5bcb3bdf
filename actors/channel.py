"""Ordered messages between two actors, for what is sent at every step.

A Ray call costs both ends a millisecond or more of CPU, which a CPU worker would rather have. So
Ray carries a channel's address and secret, and the steps and tokens go over a plain connection.
Nothing is unpickled from a peer that has not shown the secret.
"""

import asyncio
import contextlib
import hmac
import pickle
import secrets
import socket
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

HEADER_BYTES = 8
HANDSHAKE_SECONDS = 10


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Listener:
    """Waits for one peer, and then stops listening."""

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_bytes(32))

    def accept(self) -> socket.socket:
        with self._socket:
            while True:
                peer, _ = self._socket.accept()
                peer.settimeout(HANDSHAKE_SECONDS)
                with contextlib.suppress(OSError):
                    shown = peer.recv(len(self.address.secret), socket.MSG_WAITALL)
                    if hmac.compare_digest(shown, self.address.secret):
                        peer.settimeout(None)
                        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        return peer
                peer.close()


class Channel:
    """An end for an event loop. Sending never blocks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Address) -> "Channel":
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(address.secret)
        return cls(reader, writer)

    @classmethod
    async def accept(cls, listener: Listener) -> "Channel":
        return cls(*await asyncio.open_connection(sock=await asyncio.to_thread(listener.accept)))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():  # whoever receives from this peer will find it gone
            self._writer.write(_frame(message))

    async def receive(self) -> Any:
        """Returns the next message. Raises EOFError or OSError once the peer has gone."""
        size = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
        return pickle.loads(await self._reader.readexactly(size))

    def close(self) -> None:
        self._writer.close()


def _frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(HEADER_BYTES) + payload


class ThreadChannel:
    """An end for threads. One more does the writing, so that sending never blocks."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._outbox = SimpleQueue[object]()
        threading.Thread(target=self._write, name="channel", daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def __iter__(self) -> Iterator[Any]:
        """The messages, until the peer has gone."""
        with contextlib.suppress(OSError), self._peer.makefile("rb") as stream:
            while header := stream.read(HEADER_BYTES):
                yield pickle.loads(stream.read(int.from_bytes(header)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._peer.sendall(_frame(self._outbox.get()))
