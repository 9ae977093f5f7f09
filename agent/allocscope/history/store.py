"""Writes segments into a directory, within a cap. It never syncs, which would add to what we measure."""

import fcntl
import os
from collections import deque
from itertools import pairwise
from pathlib import Path

from allocscope.history.archive import BLOCK_BYTES, segments_in
from allocscope.history.reading import Reading
from allocscope.history.stored_form import SEGMENT_BYTES, SEGMENT_SECONDS, SegmentName
from allocscope.history.writer import SegmentWriter

KEPT_SECONDS = 7 * 86_400
# The disk is nearly full when it has less room than both of these.
RESERVED_SHARE, RESERVED_BYTES = 0.05, 10**9
# History makes room in steps of this share of its cap, and shrinks to as much on a nearly full disk.
SMALLEST_SHARE = 1 / 16
# The readings between two damaged places are lost if no key lies between those. A key costs eight steps.
STEPS_BETWEEN_KEYS = 60


class NotStored(Exception):
    """`cause` is a label value."""

    def __init__(self, cause: str, explanation: str) -> None:
        super().__init__(explanation)
        self.cause = cause


class Store:
    """For one thread. Every method may raise OSError or NotStored, and may wait long for the disk."""

    def __init__(self, directory: Path, cap: int) -> None:
        self._directory = directory
        self._cap = cap
        self._sizes: dict[SegmentName, int] = {}
        self._open: tuple[SegmentName, SegmentWriter, int] | None = None
        self.size = 0
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in segments_in(directory):
                self._note_size(name, (directory / str(name)).lstat().st_size)
        except OSError as error:
            os.close(self._descriptor)
            if isinstance(error, BlockingIOError):
                raise NotStored("in_use", "another allocscope records there") from None
            raise

    def close(self) -> None:
        self._end_segment()
        os.close(self._descriptor)

    def append(self, reading: Reading) -> None:
        self._give_way()
        most_bytes = min(SEGMENT_BYTES, int(self._cap * SMALLEST_SHARE))
        if self._open and not self._open[1].takes(reading, most_bytes):
            self.seal()
            self._end_segment()
        name, writer, descriptor = self._open or self._begin_segment(reading)
        # A file that was deleted under us would take the readings with it.
        if not os.fstat(descriptor).st_nlink:
            raise FileNotFoundError(0, "its newest file was deleted")
        self._write(name, descriptor, writer.frame(reading), writer.size)
        if writer.steps_since_key >= STEPS_BETWEEN_KEYS:
            self.seal()

    def seal(self) -> None:
        """Write a key, from which the steps since the last one can be read backwards."""
        if self._open and self._open[1].steps_since_key:
            name, writer, descriptor = self._open
            self._write(name, descriptor, writer.key(), writer.size)

    def _write(self, name: SegmentName, descriptor: int, frame: bytes, size: int) -> None:
        self._note_size(name, size)
        self._shrink_to(self._cap)
        if self.size > self._cap:
            raise NotStored("too_small", "one reading is larger than --history.size")
        if os.write(descriptor, frame) < len(frame):
            raise NotStored("disk_full", "the disk is full")

    def _begin_segment(self, reading: Reading) -> tuple[SegmentName, SegmentWriter, int]:
        name = SegmentName(max(self._sizes).sequence + 1 if self._sizes else 1, int(reading.time))
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        self._open = name, SegmentWriter(reading), os.open(str(name), flags, 0o600, dir_fd=self._descriptor)
        self._note_size(name, 0)
        # Age is recorded time, so that a clock that jumps ahead deletes nothing.
        ages = deque(min(max(b.start - a.start, 0), SEGMENT_SECONDS) for a, b in pairwise(self._sizes))
        age = sum(ages)
        while ages and (age := age - ages.popleft()) >= KEPT_SECONDS:
            self._delete_oldest()
        return self._open

    def _end_segment(self) -> None:
        if self._open:
            descriptor, self._open = self._open[2], None
            if not os.fstat(descriptor).st_size:
                (self._directory / str(max(self._sizes))).unlink(missing_ok=True)
            os.close(descriptor)

    def _give_way(self) -> None:
        disk = os.fstatvfs(self._descriptor)
        reserve = min(RESERVED_BYTES, RESERVED_SHARE * disk.f_blocks * disk.f_frsize)
        if (lacking := reserve - disk.f_bavail * disk.f_frsize) > 0:
            before = self.size
            self._shrink_to(max(before - lacking, self._cap * SMALLEST_SHARE))
            if before - self.size < lacking:
                raise NotStored("disk_full", "the disk is nearly full")

    def _shrink_to(self, size: float) -> None:
        while self.size > size and len(self._sizes) > 1:
            self._delete_oldest()

    def _delete_oldest(self) -> None:
        name = next(iter(self._sizes))
        (self._directory / str(name)).unlink(missing_ok=True)
        self.size -= self._sizes.pop(name)

    def _note_size(self, name: SegmentName, size: int) -> None:
        on_disk = -(-size // BLOCK_BYTES) * BLOCK_BYTES
        self.size += on_disk - self._sizes.get(name, 0)
        self._sizes[name] = on_disk
