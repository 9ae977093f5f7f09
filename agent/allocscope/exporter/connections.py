"""The web server's connections, within fixed bounds on time, sockets and memory.

They are plain sockets, since asyncio's TLS transport takes 256 KiB for each client that merely connects.
"""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
import struct
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
# A connection is not given up for a newer one before it has had this long for its current step.
GRACE_SECONDS = 0.25
# What slow readers may keep in memory beside their largest page, when another page is to be made.
MAX_HELD_BYTES = 2560 * 1024

_T = TypeVar("_T")


class Connection:
    def __init__(self, accepted: socket.socket, peer: str) -> None:
        self.socket = accepted
        self.peer = peer
        self.since = time.monotonic()
        self.deadline = asyncio.timeout(None)
        # The body being sent.
        self.held = b""
        # Such a connection never loses its place.
        self.awaits_page = False

    def allow(self, seconds: float) -> None:
        """Begin a step that must end within this time, however the client trickles."""
        self.since = time.monotonic()
        self.deadline.reschedule(self.since + seconds)

    async def attempt(self, operation: Callable[..., _T], *arguments: object, writes: bool = False) -> _T:
        while True:
            try:
                return operation(*arguments)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                to_write = isinstance(error, ssl.SSLWantWriteError) if self._is_secure else writes
            await _ready(self.socket, to_write)

    async def send(self, head: bytes, body: bytes) -> None:
        self.held = body
        for rest in (memoryview(head), memoryview(body)):
            while rest:
                rest = rest[await self.attempt(self.socket.send, rest, writes=True) :]
        self.held = b""

    def close(self) -> None:
        if self.held:
            # Reset, or the kernel keeps the unsent part for a client that does not read.
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.held = b""
        self.socket.close()

    @property
    def _is_secure(self) -> bool:
        return isinstance(self.socket, ssl.SSLSocket)


class Connections:
    def __init__(self, serve: Callable[[Connection], Awaitable[None]]) -> None:
        self._serve = serve
        self._tasks: dict[Connection, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    async def accept(self, listener: socket.socket) -> None:
        while True:
            await _ready(listener, to_write=False)
            while len(self) >= MAX_CONNECTIONS and not self._make_room():
                await asyncio.sleep(GRACE_SECONDS / 10)
            try:
                accepted, address = listener.accept()
            except BlockingIOError:
                continue
            except OSError as error:
                log.warning("cannot accept a connection: %s", os.strerror(error.errno or 0))
                await asyncio.sleep(1)
                continue
            accepted.setblocking(False)
            connection = Connection(accepted, address[0])
            self._tasks[connection] = asyncio.create_task(self._run(connection))

    async def release_pages(self) -> None:
        """Drop slow readers until the pages that they hold fit, large pages first and of those the oldest."""
        while readers := [each for each in self._tasks if each.held]:
            sizes = sorted({id(each.held): len(each.held) for each in readers}.values())
            if sum(sizes[:-1]) <= MAX_HELD_BYTES:
                return
            evicted = self._evict(min(readers, key=lambda each: (-len(each.held).bit_length(), each.since)))
            await asyncio.sleep(0 if evicted else GRACE_SECONDS / 10)

    async def _run(self, connection: Connection) -> None:
        try:
            async with connection.deadline:
                await self._serve(connection)
        except (OSError, asyncio.CancelledError):
            # A cancelled task would keep its traceback, and with that the page that it was sending.
            pass
        except Exception as error:
            # Its message could quote the request.
            log.error("a request failed with %s", type(error).__name__)
        finally:
            self._tasks.pop(connection, None)
            connection.close()

    def _make_room(self) -> bool:
        """Drop the longest-waiting connection of the address that has the most."""
        waiting = [each for each in self._tasks if not each.awaits_page]
        crowd = crowds(waiting)
        return bool(waiting) and self._evict(min(waiting, key=lambda each: (-crowd[each.peer], each.since)))

    def _evict(self, connection: Connection) -> bool:
        return time.monotonic() - connection.since >= GRACE_SECONDS and self._tasks.pop(connection).cancel()


def crowds(connections: Collection[Connection]) -> Counter[str]:
    """How many of them each address has."""
    return Counter(each.peer for each in connections)


async def _ready(sock: socket.socket, to_write: bool) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    (loop.add_writer if to_write else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(descriptor)
