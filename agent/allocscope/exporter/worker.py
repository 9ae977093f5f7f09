"""One kind of slow work, done off the serving thread. Connections that wait for equal jobs share one run."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from allocscope.exporter.connections import Connection, crowds

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_Job = tuple[Callable[..., Any], tuple[Hashable, ...]]


class Worker:
    def __init__(
        self, name: str, make_room: Callable[[], Awaitable[None]] | None = None, rest_after_failure: float = 0
    ) -> None:
        """Work that makes pages has `make_room`. After a false result it rests so many times as long."""
        self._name = name
        self._make_room = make_room
        self._rest_after_failure = rest_after_failure
        self._waiting: dict[Connection, tuple[_Job, asyncio.Future[Any]]] = {}
        self._task: asyncio.Task[None] | None = None
        self._jobs: queue.SimpleQueue[tuple[_Job, Future[object]] | None] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, lets the agent end while a disk hangs.
        self._thread = threading.Thread(target=self._take_jobs, name=name, daemon=True)

    def close(self) -> None:
        self._jobs.put(None)

    async def run(
        self, connection: Connection, function: Callable[..., _T], *arguments: Hashable
    ) -> _T | None:
        """None if the function raised."""
        result: asyncio.Future[_T | None] = asyncio.Future()
        self._waiting[connection] = (function, arguments), result
        connection.awaits_page = self._make_room is not None
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._work())
        try:
            return await result
        finally:
            connection.awaits_page = False
            del self._waiting[connection]

    async def _work(self) -> None:
        """One job at a time, so that none queues up for a client that has gone."""
        while self._waiting:
            if self._make_room:
                await self._make_room()
            crowd = crowds(self._waiting)
            if first := min(self._waiting, key=lambda each: (crowd[each.peer], each.since), default=None):
                began = time.monotonic()
                succeeded = await self._deliver(self._waiting[first][0])
                await asyncio.sleep(0 if succeeded else (time.monotonic() - began) * self._rest_after_failure)

    async def _deliver(self, job: _Job) -> bool:
        outcome: Future[object] = Future()
        self._jobs.put((job, outcome))
        if self._thread.ident is None:
            self._thread.start()
        value = await asyncio.wrap_future(outcome)
        for wanted, result in self._waiting.values():
            if wanted == job and not result.done():
                result.set_result(value)
        return bool(value)

    def _take_jobs(self) -> None:
        while order := self._jobs.get():
            self._carry_out(*order)
            # Its outcome holds a whole page.
            del order

    def _carry_out(self, job: _Job, outcome: Future[object]) -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(job[0](*job[1]))
            except Exception:
                log.exception("the %s thread failed", self._name)
                outcome.set_result(None)
