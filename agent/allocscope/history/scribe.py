"""The thread that takes readings to the disk, so that a slow or broken disk delays nothing else."""

import contextlib
import errno
import logging
import queue
import threading
from pathlib import Path

from allocscope.history.reading import Reading
from allocscope.history.store import NotStored, Store

log = logging.getLogger(__name__)

MAX_WAITING = 6
# A new start costs a whole reading, and so is tried only this often.
RETRY_SECONDS = 55
CLOSING_SECONDS = 2


class Scribe:
    def __init__(self, directory: Path, cap: int) -> None:
        self.directory = directory
        self._cap = cap
        self._store: Store | None = None
        self._problem: NotStored | None = None
        self._retry_at = 0.0
        self._waiting: queue.Queue[Reading | None] = queue.Queue(MAX_WAITING)
        self.size = 0
        # Readings that were not stored, by cause. Each count has one thread that writes it.
        self.lost = dict.fromkeys(("slow_disk", "disk_full", "in_use", "too_small", "error"), 0)
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str:
        """Why readings are not being stored, if they are not."""
        return f"{self.directory}: {problem}" if (problem := self._problem) else ""

    @property
    def may_serve(self) -> bool:
        """Another agent's files may be meant to stay behind another password."""
        return not ((problem := self._problem) and problem.cause == "in_use")

    def take(self, reading: Reading) -> None:
        try:
            self._waiting.put_nowait(reading)
        except queue.Full:
            self.lost["slow_disk"] += 1

    def wait(self) -> None:
        """Until every reading that was taken has been dealt with."""
        self._waiting.join()

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put(None, timeout=CLOSING_SECONDS)
            self._thread.join(CLOSING_SECONDS)

    def _run(self) -> None:
        while reading := self._waiting.get():
            if not self._problem or reading.steady_time >= self._retry_at:
                self._write(reading)
            if self._problem:
                self.lost[self._problem.cause] += 1
            self._waiting.task_done()
        if self._store:
            with contextlib.suppress(OSError, NotStored):
                self._store.seal()
        self._close_store()

    def _write(self, reading: Reading) -> None:
        try:
            self._store = self._store or Store(self.directory, self._cap)
            self._store.append(reading)
        except NotStored as problem:
            self._fail(reading, NotStored(problem.cause, str(problem)))
        except OSError as error:
            cause = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "error"
            self._fail(reading, NotStored(cause, error.strerror or "it cannot be written"))
        except Exception:
            log.exception("a reading could not be stored")
            self._fail(reading, NotStored("error", "allocscope failed to store a reading"))
        else:
            if self._problem:
                log.info("history is being written to %s again", self.directory)
            self._problem, self.size = None, self._store.size

    def _fail(self, reading: Reading, problem: NotStored) -> None:
        if str(problem) != str(self._problem):
            log.warning("history is not being written to %s: %s", self.directory, problem)
        self._problem, self._retry_at = problem, reading.steady_time + RETRY_SECONDS
        self._close_store()

    def _close_store(self) -> None:
        if store := self._store:
            self._store, self.size = None, store.size
            with contextlib.suppress(OSError):
                store.close()
