"""Finds each Nomad client's state.db and follows it, in a thread, so that a slow disk delays no scrape."""

import contextlib
import math
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from allocscope.inventory.timing import Timing
from allocscope.kernel import inotify
from allocscope.nomad.agents import (
    PRIVILEGES,
    Kind,
    StateFile,
    clients_without_state_db,
    find_state_db,
    kind_without_state_db,
    start_time,
)
from allocscope.nomad.bolt import Unreadable
from allocscope.nomad.complaints import Complaints
from allocscope.nomad.statedb import Changes, StateDb
from allocscope.nomad.version import nomad_version

# A client opens its state.db within moments of starting; a server never does.
MIN_SEARCH_SECONDS, MAX_SEARCH_SECONDS = 0.1, 60.0
# By this age an agent has opened the databases that tell what it is.
STARTING_SECONDS = 5
# How long a stopped client's allocations are kept while another client runs.
RETIRE_SECONDS = 600
# Any user can start an agent, and each client costs two threads.
MAX_CLIENTS = 8


class ClientState(NamedTuple):
    node_id: str
    node_name: str
    version: str
    size: int
    readable: bool
    # 0 while Nomad is down.
    pid: int


class HostState(NamedTuple):
    clients: tuple[ClientState, ...] = ()
    # Agents that may be clients, and that have no state.db (-dev, or before Nomad 0.6) or hide it from us.
    without_file: frozenset[int] = frozenset()
    hidden: bool = False
    agents: tuple[int, ...] = ()


class _Client:
    """One state directory. It outlives its agent, so that names are kept while Nomad is down."""

    def __init__(self, meta_keys: Sequence[str]) -> None:
        self.db = StateDb(meta_keys)
        self.file: StateFile | None = None
        self.pid = 0
        self.path = self.node_id = self.node_name = self.version = ""
        self.identity = (0, 0)
        self.fd: int | None = None
        self.watch: int | None = None
        self.readable = False
        self.walked_at = self.released_at = 0.0

    def release(self, now: float) -> None:
        """An open file would keep Nomad's volume from being unmounted."""
        for fd in (self.fd, self.watch):
            if fd is not None:
                os.close(fd)
        self.file = self.fd = self.watch = None
        self.pid, self.released_at = 0, now


class StateFiles:
    """With `read` off, it only finds the clients and their node ids."""

    def __init__(
        self,
        meta_keys: Sequence[str],
        complaints: Complaints,
        clock: Callable[[], float],
        timing: Timing,
        *,
        read: bool,
    ) -> None:
        self.state = HostState()
        self.changes: deque[Changes] = deque()
        # The time up to which every allocation of every state.db is known.
        self.complete_at = 0.0
        self._meta_keys = meta_keys
        self._complaints = complaints
        self._clock, self._timing = clock, timing
        self._read = read
        self._clients: list[_Client] = []
        self._pids: tuple[int, ...] = ()
        # For agents without a state.db: when each was first seen, and when to search again.
        self._searches: dict[int, tuple[float, float]] = {}
        self._kinds: dict[int, Kind] = {}
        self._has_tasks = False
        self._hidden: set[int] = set()
        self._stopped = False
        self._caught_up = threading.Event()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="statedb", daemon=True)

    def follow(self, agent_pids: Sequence[int], *, has_tasks: bool) -> None:
        """Name the live agents. The first call waits a moment, so that the first scrape has names."""
        before, self._pids, self._has_tasks = self._pids, tuple(sorted(agent_pids)), has_tasks
        if self._thread.ident is None:
            self.state = HostState(agents=self._pids)
            self._thread.start()
            self._caught_up.wait(1)
        elif self._pids != before:
            self.hurry()

    def hurry(self) -> None:
        """Look now. A client over gc_max_allocs deletes an allocation 30 ms after it starts its logger."""
        os.eventfd_write(self._wake, 1)

    def close(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self.hurry()
        if self._thread.ident:
            self._thread.join(2)
        if not self._thread.is_alive():
            os.close(self._wake)

    def _run(self) -> None:
        walk_at = 0.0
        while not self._stopped:
            began = self._clock()
            walking = began >= walk_at
            if walking:
                walk_at = began + self._timing.walk_seconds
            try:
                self._step(began, walking)
            except Exception:
                self._complaints.say("statedb bug", "following state.db failed", traceback=True)
                for client in self._clients:
                    client.readable = False
                self._publish(self._pids)
            self._caught_up.set()
            self._wait(min([walk_at, *(due for _, due in self._searches.values())]))
        for client in self._clients:
            client.release(self._clock())

    def _wait(self, until: float) -> None:
        """Until then, until hurried, or until a file has been written and the pause is over."""
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        watches = [client.watch for client in self._clients if client.watch is not None]
        if not poll.poll(1000 * min(max(until - self._clock(), 0.001), self._timing.peek_seconds)):
            for watch in watches:
                poll.register(watch, select.POLLIN)
            poll.poll(1000 * max(until - self._clock(), 0))
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wake)
        for watch in watches:
            inotify.drain(watch)

    def _step(self, now: float, walking: bool) -> None:
        pids = self._pids
        for client in self._clients:
            if client.file and (client.pid not in pids or (walking and not client.file.is_held())):
                self._scan(client, walking=True)
                client.release(now)
        self._search(pids, now)
        for client in self._clients:
            if client.file:
                client.node_id = client.node_id or client.file.node_id()
                self._scan(client, walking=walking or not client.walked_at)
        if walking and any(client.file for client in self._clients):
            for client in [each for each in self._clients if not each.file]:
                if now - client.released_at > RETIRE_SECONDS:
                    self._retire(client)
        self._publish(pids)

    def _retire(self, client: _Client) -> None:
        self._clients.remove(client)
        others = {
            key: each for other in reversed(self._clients) for key, each in other.db.allocations.items()
        }
        self.changes.append(Changes([(alloc_id, others.get(alloc_id)) for alloc_id in client.db.allocations]))

    def _search(self, pids: tuple[int, ...], now: float) -> None:
        holders = {client.pid for client in self._clients}
        self._searches = {pid: self._searches.get(pid, (now, now)) for pid in pids if pid not in holders}
        self._kinds = {pid: kind for pid, kind in self._kinds.items() if pid in pids}
        self._hidden &= self._searches.keys()
        for pid, (since, due) in list(self._searches.items()):
            if now < due:
                continue
            self._searches[pid] = (
                since,
                now + min(max((now - since) / 8, MIN_SEARCH_SECONDS), MAX_SEARCH_SECONDS),
            )
            try:
                file = find_state_db(pid)
                self._hidden.discard(pid)
                if file and self._adopt(pid, file):
                    del self._searches[pid]
                    self._kinds[pid] = "other"
                elif not file and pid not in self._kinds:
                    self._note_kind(pid, now - since)
            except PermissionError:
                # The kernel says the same of a process that has just gone.
                if os.path.exists(f"/proc/{pid}"):
                    self._hidden.add(pid)
                    self._complaints.say("privileges", f"cannot see Nomad's state.db; {PRIVILEGES}")
            except OSError:
                continue

    def _note_kind(self, pid: int, watched_seconds: float) -> None:
        kind = kind_without_state_db(pid)
        age = max(watched_seconds, self._timing.wall_clock() - (start_time(pid) or math.inf))
        if kind != "old client" or age >= STARTING_SECONDS:
            self._kinds[pid] = kind

    def _adopt(self, pid: int, file: StateFile) -> bool:
        if any(client.file and client.identity == file.identity for client in self._clients):
            # A child between fork and exec shares the agent's descriptors.
            return False
        idle = [client for client in self._clients if not client.file]
        node_id, path = file.node_id(), file.directory
        # The same client again: as it was, moved to another directory, or wiped.
        same = [
            *(each for each in idle if each.identity == file.identity),
            *(each for each in idle if node_id and each.node_id == node_id),
            *(each for each in idle if each.path == path),
        ]
        if not same and len(self._clients) >= MAX_CLIENTS:
            if not idle:
                self._complaints.say("clients", f"only the first {MAX_CLIENTS} Nomad clients are read")
                return False
            self._retire(idle[0])
        fd = file.open() if self._read else None
        client = same[0] if same else _Client(self._meta_keys)
        if not same:
            self._clients.append(client)
        client.db.forget_pages()
        client.file, client.pid, client.path, client.identity, client.fd = file, pid, path, file.identity, fd
        client.node_id, client.walked_at = node_id, 0.0
        client.version = nomad_version(f"/proc/{pid}/exe")
        if fd is not None:
            try:
                client.watch = inotify.watch_writes(fd)
            except OSError as error:
                self._complaints.say(
                    "inotify",
                    f"cannot watch state.db ({error.strerror}), so the shortest allocations may go unnamed;"
                    " raise fs.inotify.max_user_instances",
                )
        return True

    def _scan(self, client: _Client, *, walking: bool) -> None:
        if client.fd is None or not (walking or client.readable):
            return
        began = self._clock()
        # A new file is empty for an instant.
        is_new = not client.walked_at and not os.fstat(client.fd).st_size
        try:
            if not walking:
                client.db.peek(client.fd)
            elif client.db.walk(client.fd):
                client.walked_at, client.readable = began, True
        except (Unreadable, OSError) as error:
            if walking and not is_new:
                cause = error.strerror if isinstance(error, OSError) else error
                self._complaints.say("statedb", f"cannot read {client.path}/state.db: {cause}")
                client.walked_at, client.readable = began, False
        changes = client.db.take_changes()
        for earlier in self._clients[: self._clients.index(client)]:
            # One agent's file has no say about another's allocations.
            changes.allocations = [
                each for each in changes.allocations if each[0] not in earlier.db.allocations
            ]
            changes.rewrites = [each for each in changes.rewrites if each[0] not in earlier.db.allocations]
        if changes.damaged:
            self._complaints.say("statedb", f"some allocations in {client.path}/state.db cannot be decoded")
        if changes.allocations:
            newest = max(client.db.allocations.values(), key=lambda each: each.create_index, default=None)
            client.node_name = newest.node_name if newest else client.node_name
        if changes.allocations or changes.rewrites or changes.damaged:
            self.changes.append(changes)

    def _publish(self, pids: tuple[int, ...]) -> None:
        clients = tuple(
            ClientState(each.node_id, each.node_name, each.version, each.db.size, each.readable, each.pid)
            for each in self._clients
            if each.walked_at or not self._read
        )
        others = clients_without_state_db(
            self._kinds, tasks_lack_a_client=self._has_tasks and not self._clients
        )
        state = HostState(clients, frozenset(others | self._hidden), bool(self._hidden), pids)
        if state != self.state:
            self.state = state
        # A stopped client writes nothing, so what was last read of it stays true.
        self.complete_at = min(
            (
                (each.walked_at if each.file else self._clock())
                if each.readable and not each.db.damaged
                else 0
                for each in self._clients
            ),
            default=0,
        )
