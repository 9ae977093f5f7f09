"""One thread that serves every connection, within fixed bounds on time, sockets and memory.

Each connection is a generator that yields what it waits for: its socket, or a job for a worker thread.
"""

import contextlib
import logging
import os
import queue
import select
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple, TypeVar

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
# A connection is not given up for a newer one before it has had this long for its current step.
GRACE_SECONDS = 0.25
# What slow readers may keep in memory beside their largest page, when another page is to be made.
MAX_HELD_BYTES = 2560 * 1024

READABLE, WRITABLE = select.POLLIN, select.POLLOUT


class Worker:
    """A thread for one kind of slow work. Connections that wait for equal jobs share one run."""

    def __init__(self, name: str, makes_pages: bool = False, rest_after_failure: float = 0) -> None:
        self.name = name
        # Such work waits for memory, and a connection that waits for it never loses its place.
        self.makes_pages = makes_pages
        # After a false result the worker idles this many times as long as the job took.
        self.rest_after_failure = rest_after_failure
        self.inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.busy = False
        self.idle_until = 0.0


class Job(NamedTuple):
    worker: Worker
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]


_T = TypeVar("_T")
Steps = Generator[int | Job, Any, _T]


class Connection:
    steps: Steps[None]

    def __init__(self, accepted: socket.socket, peer: str) -> None:
        self.socket = accepted
        self.peer = peer
        self.since = self.deadline = 0.0
        # The body being sent.
        self.held = b""
        self.job: Job | None = None

    def allow(self, seconds: float) -> None:
        """Begin a step that must end within this time, however the client trickles."""
        self.since = time.monotonic()
        self.deadline = self.since + seconds


class Loop:
    def __init__(self, listener: socket.socket, serve: Callable[[Connection], Steps[None]]) -> None:
        self._listener = listener
        self._serve = serve
        self._connections: dict[int, Connection] = {}
        self._workers: set[Worker] = set()
        self._finished: queue.SimpleQueue[tuple[Job, object, float]] = queue.SimpleQueue()
        self._wakeup, self._waker = socket.socketpair()
        self._poll = select.poll()
        self._poll.register(self._wakeup, READABLE)
        self._accept_from = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()
        for descriptor in list(self._connections):
            self._drop(descriptor)
        for worker in self._workers:
            worker.inbox.put(None)
        for own in (self._listener, self._wakeup, self._waker):
            own.close()

    def _wake(self) -> None:
        # A worker can finish after the loop has closed.
        with contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def _run(self) -> None:
        while not self._closing:
            self._turn()

    def _turn(self) -> None:
        now = time.monotonic()
        for descriptor in [key for key, each in self._connections.items() if each.deadline <= now]:
            self._drop(descriptor)
        self._start_jobs(now)
        self._poll.register(self._listener, READABLE if self._accept_from <= now else 0)
        moments = [self._accept_from, *(worker.idle_until for worker in self._workers)]
        moments += [each.deadline for each in self._connections.values()]
        timeout = min((1000 * (moment - now) for moment in moments if moment > now), default=None)
        ready = [descriptor for descriptor, _ in self._poll.poll(timeout)]
        # Results go first: a request that is read later may have begun after they were finished.
        if self._wakeup.fileno() in ready:
            self._wakeup.recv(64)
        self._deliver()
        for descriptor in ready:
            if descriptor in self._connections:
                self._deliver()
                self._advance(descriptor)
        if self._listener.fileno() in ready:
            self._accept()

    def _accept(self) -> None:
        for _ in range(16):
            if len(self._connections) >= MAX_CONNECTIONS and not self._make_room():
                self._accept_from = time.monotonic() + GRACE_SECONDS / 10
                return
            try:
                accepted, address = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                log.warning("cannot accept a connection: %s", os.strerror(error.errno or 0))
                self._accept_from = time.monotonic() + 1
                return
            accepted.setblocking(False)
            connection = self._connections[accepted.fileno()] = Connection(accepted, address[0])
            connection.steps = self._serve(connection)
            self._deliver()
            self._advance(accepted.fileno())

    def _make_room(self) -> bool:
        """Drop the longest-waiting connection of the address that has the most."""
        waiting = {
            descriptor: each
            for descriptor, each in self._connections.items()
            if each.job is None or not each.job.worker.makes_pages
        }
        if not waiting:
            return False
        crowd = Counter(each.peer for each in waiting.values())
        return self._evict(min(waiting, key=lambda key: (-crowd[waiting[key].peer], waiting[key].since)))

    def _evict(self, descriptor: int) -> bool:
        if time.monotonic() - self._connections[descriptor].since < GRACE_SECONDS:
            return False
        self._drop(descriptor)
        return True

    def _advance(self, descriptor: int, result: object = None) -> None:
        connection = self._connections.get(descriptor)
        if connection is None:
            return
        try:
            wanted = connection.steps.send(result)
        except (StopIteration, OSError):
            self._drop(descriptor)
            return
        except Exception as error:
            # Its message could quote the request.
            log.error("a request failed with %s", type(error).__name__)
            self._drop(descriptor)
            return
        if isinstance(wanted, Job):
            connection.job = wanted
            self._unwatch(descriptor)
        else:
            self._poll.register(descriptor, wanted)

    def _unwatch(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._poll.unregister(descriptor)

    def _drop(self, descriptor: int) -> None:
        connection = self._connections.pop(descriptor)
        self._unwatch(descriptor)
        connection.steps.close()
        if connection.held:
            # Reset, or the kernel keeps the unsent part for a client that does not read.
            with contextlib.suppress(OSError):
                connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.socket.close()

    def _start_jobs(self, now: float) -> None:
        """Hand each idle worker one job, so that none queues up for a client that has gone."""
        waiting = [(each, each.job) for each in self._connections.values() if each.job]
        crowd = Counter(each.peer for each, _ in waiting)
        for _, job in sorted(waiting, key=lambda pair: (crowd[pair[0].peer], pair[0].since)):
            worker = job.worker
            if worker.busy or worker.idle_until > now:
                continue
            if worker.makes_pages and not self._release_pages():
                worker.idle_until = now + GRACE_SECONDS / 10
                continue
            if worker not in self._workers:
                self._workers.add(worker)
                threading.Thread(target=self._work, args=(worker,), name=worker.name, daemon=True).start()
            worker.busy = True
            worker.inbox.put(job)

    def _work(self, worker: Worker) -> None:
        while job := worker.inbox.get():
            began = time.monotonic()
            self._finished.put((job, self._result_of(job), time.monotonic() - began))
            self._wake()

    @staticmethod
    def _result_of(job: Job) -> object:
        try:
            return job.function(*job.arguments)
        except Exception:
            log.exception("the %s thread failed", job.worker.name)
            return None

    def _deliver(self) -> None:
        while not self._finished.empty():
            job, result, seconds = self._finished.get()
            job.worker.busy = False
            if not result:
                job.worker.idle_until = time.monotonic() + seconds * job.worker.rest_after_failure
            for descriptor, connection in list(self._connections.items()):
                if connection.job == job:
                    connection.job = None
                    self._advance(descriptor, result)

    def _release_pages(self) -> bool:
        """Drop slow readers until the pages that they hold fit, large pages first and of those the oldest."""
        while True:
            readers = {descriptor: each for descriptor, each in self._connections.items() if each.held}
            sizes = sorted({id(each.held): len(each.held) for each in readers.values()}.values())
            if sum(sizes[:-1]) <= MAX_HELD_BYTES:
                return True
            victim = min(readers, key=lambda key: (-len(readers[key].held).bit_length(), readers[key].since))
            if not self._evict(victim):
                return False
