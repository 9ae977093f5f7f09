"""Counts once the pages that several of an owner's processes map, as after a fork or with shared memory.

A task's own cgroup knows the answer. For any other owner the kernel has to walk page tables, so that is done
seldom, and the overlap that it found is applied to the sizes of each later reading.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from allocscope.kernel.cgroupfs import MemoryUse
from allocscope.kernel.layouts.usage import ADDRESS_SPACE_SIZE, Headcount
from allocscope.kernel.small_files import read_small_file

# Less than this is within the error of the kernel's own counts.
_NEGLIGIBLE_BYTES = 2 << 20
_FRESH_SECONDS = 30
# Measuring again may take this share of a core. A first measurement does not wait for that.
_BUDGET = 0.001
_SECONDS_A_READING = 0.1
_PROPORTIONAL = re.compile(rb"\nPss_Anon: +(\d+) kB.*\nPss_Shmem: +(\d+) kB", re.DOTALL)


class _Overlap(NamedTuple):
    first_time: float
    time: float
    processes: int
    # Of the memory beside the largest process's, the share that is only a repeat.
    anon: float
    shared: float


class SharedPages:
    def __init__(
        self,
        list_address_spaces: Callable[[], bytes],
        cgroup_use: Callable[[int], MemoryUse | None],
        clock: Callable[[], float] = time.monotonic,
        procfs: str = "/proc",
    ) -> None:
        self._list_address_spaces = list_address_spaces
        self._cgroup_use = cgroup_use
        self._clock = clock
        self._procfs = procfs
        # The owner ids whose figures can change while their processes' sizes do not.
        self.sharing: set[int] = set()
        self._overlaps: dict[int, _Overlap] = {}
        self._address_spaces: dict[int, list[tuple[int, int, int]]] | None = None
        self._spent = self._rest_until = 0.0

    def begin_reading(self) -> None:
        self._address_spaces, self._spent = None, 0.0

    def forget(self, owner_id: int) -> None:
        self.sharing.discard(owner_id)
        self._overlaps.pop(owner_id, None)

    def count_once(self, owner_id: int, count: Headcount) -> tuple[int | None, int | None]:
        """Anonymous and shared bytes; None while they wait for their first measurement."""
        further_anon = count.anon - count.largest_anon if count.forks else 0
        further_shared = count.shared - count.largest_shared
        if further_anon + further_shared < _NEGLIGIBLE_BYTES:
            self.sharing.discard(owner_id)
            # The kernel counts a process's pages in batches, and may have counted none of a tiny one's.
            use = self._cgroup_use(owner_id) if count.anon < _NEGLIGIBLE_BYTES else None
            return use.anon if use and use.anon < _NEGLIGIBLE_BYTES else count.anon, count.shared
        self.sharing.add(owner_id)
        if use := self._cgroup_use(owner_id):
            return (
                min(max(use.anon, count.anon - further_anon), count.anon),
                min(max(use.shared, count.largest_shared), count.shared),
            )
        if self._is_due(self._overlaps.get(owner_id), count):
            self._measure(owner_id, count)
        if overlap := self._overlaps.get(owner_id):
            return (
                count.anon - round(overlap.anon * further_anon),
                count.shared - round(overlap.shared * further_shared),
            )
        return None, None

    def _is_due(self, overlap: _Overlap | None, count: Headcount) -> bool:
        if self._spent >= _SECONDS_A_READING:
            return False
        if not overlap or not overlap.processes / 2 < count.processes < overlap.processes * 2:
            return True
        # New forks soon copy pages. Later, the more owners there are, the longer each waits for its turn.
        wait = min(overlap.time - overlap.first_time, _FRESH_SECONDS * len(self._overlaps))
        now = self._clock()
        return now >= self._rest_until and now - overlap.time > wait

    def _measure(self, owner_id: int, count: Headcount) -> None:
        """If time runs out, the processes that were read stand for the others."""
        started = self._clock()
        anon = shared = anon_once = shared_once = 0
        for pid, its_anon, its_shared in self._address_spaces_of(owner_id):
            if match := _PROPORTIONAL.search(read_small_file(f"{self._procfs}/{pid}/smaps_rollup")):
                anon, anon_once = anon + its_anon, anon_once + 1024 * int(match[1])
                shared, shared_once = shared + its_shared, shared_once + 1024 * int(match[2])
            if self._clock() - started >= _SECONDS_A_READING:
                break
        now = self._clock()
        self._spent += now - started
        saved_since = now - _SECONDS_A_READING / _BUDGET
        self._rest_until = max(self._rest_until, saved_since) + (now - started) / _BUDGET
        if anon or shared:
            self._overlaps[owner_id] = _Overlap(
                self._overlaps[owner_id].first_time if owner_id in self._overlaps else now,
                now,
                count.processes,
                _repeated_share(anon_once, anon, count.anon, count.largest_anon),
                _repeated_share(shared_once, shared, count.shared, count.largest_shared),
            )

    def _address_spaces_of(self, owner_id: int) -> list[tuple[int, int, int]]:
        if self._address_spaces is None:
            self._address_spaces = defaultdict(list)
            for anon, shared, owner, pid in ADDRESS_SPACE_SIZE.iter_unpack(self._list_address_spaces()):
                self._address_spaces[owner].append((pid, anon, shared))
        return self._address_spaces[owner_id]


def _repeated_share(sample_once: int, sample: int, total: int, largest: int) -> float:
    if not sample or total == largest:
        return 0
    return min(1, max(0, total * (1 - sample_once / sample) / (total - largest)))
