"""How full and how busy the disks under Nomad's directories are, and who fills them."""

import contextlib
import mmap
import os
from collections.abc import Mapping
from typing import NamedTuple

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.features import function_ids
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.disks import SETTINGS, device_key
from allocscope.kernel.small_files import read_small_file
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.nomad.directories import find_directories
from allocscope.signals.counts import CountingProbe
from allocscope.signals.host import KernelCounter
from allocscope.signals.signal import Context

_PROGRAM = "count_append"
# The kernel has this function if it has the program's tracepoint.
_TRACEPOINT = "__traceiter_writeback_dirty_folio"
_SEARCH_SECONDS = 60
# How many of the latest logmons are asked where their logs are. Two clients may differ.
_LOGMONS_ASKED = 4
# Milliseconds in /sys/dev/block/*/stat.
_STAT_FIELDS = {metrics.DISK_BUSY: 9, metrics.DISK_QUEUED: 10}


class _Disk(NamedTuple):
    path: str
    device: int
    # Its directory in sysfs. Btrfs, ZFS and tmpfs have none.
    block_device: str


class Disks(CountingProbe):
    name = "disks"
    hook = "tracepoint"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counters = {metric: KernelCounter(self.ledger, metric) for metric in _STAT_FIELDS}
        # By the values of the labels.
        self._disks: dict[tuple[str, ...], _Disk] = {}
        self._agents: list[int] = []
        self._searched = self._agents_changed = self.ledger.clock()

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(mmap.PAGESIZE.bit_length() - 1))
        if not function_ids([_TRACEPOINT]):
            probe.skip(_PROGRAM)

    def start(self) -> None:
        self.probe.attach(*self.probe.programs)

    def route(self, account: Account, detail: int, column: int) -> Sink:
        return self.ledger.cell(account, metrics.DISK_APPENDED)

    def read(self) -> None:
        super().read()
        if self._is_search_due():
            self._search()
        self._read_room()
        stats = {
            labels: read_small_file(f"{disk.block_device}/stat").split()
            for labels, disk in self._disks.items()
            if disk.block_device
        }
        for metric, field in _STAT_FIELDS.items():
            totals = {labels: 10**6 * int(stat[field]) for labels, stat in stats.items() if stat}
            self._counters[metric].update(totals)

    def unmeasured(self) -> Mapping[Metric, str]:
        if _PROGRAM not in self.probe.programs:
            return {metrics.DISK_APPENDED: "it needs Linux 5.17"}
        if all(disk.block_device for (directory, _), disk in self._disks.items() if directory == "alloc"):
            return {}
        return {metrics.DISK_APPENDED: "the allocations' filesystem does not lie on one block device"}

    def _is_search_due(self) -> bool:
        agents, now = self.owners.agent_pids(), self.ledger.clock()
        if agents != self._agents:
            self._agents, self._agents_changed = agents, now
            return True
        # A client makes its directories a little after it has started.
        is_starting = now - self._agents_changed < _SEARCH_SECONDS
        lacks_one = {directory for directory, _ in self._disks} != {"alloc", "state"}
        return (is_starting and lacks_one) or now - self._searched >= _SEARCH_SECONDS

    def _search(self) -> None:
        self._searched = self.ledger.clock()
        logmons = [
            identity.pid
            for identity in self.registry.identities.values()
            if identity.owner and identity.owner.role == "logmon"
        ]
        for directory, path in find_directories(self._agents, logmons[-_LOGMONS_ASKED:]):
            with contextlib.suppress(OSError):
                device = os.stat(path).st_dev
                link = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
                place = os.path.realpath(link)
                disk = _Disk(path, device, "" if place == link else place)
                self._disks[directory, os.path.basename(place)] = disk
                if directory == "alloc":
                    self.probe.map("watched_disks").put(device_key(device), U32.pack(1))

    def _read_room(self) -> None:
        room = {}
        for labels, disk in list(self._disks.items()):
            with contextlib.suppress(OSError):
                if os.stat(disk.path).st_dev == disk.device:
                    room[labels] = os.statvfs(disk.path)
                    continue
            del self._disks[labels]
            self._agents = []
        with_inodes = {labels: each for labels, each in room.items() if each.f_files}
        replace = self.ledger.replace
        replace(metrics.DISK_SIZE, {labels: each.f_blocks * each.f_frsize for labels, each in room.items()})
        replace(
            metrics.DISK_AVAILABLE, {labels: each.f_bavail * each.f_frsize for labels, each in room.items()}
        )
        replace(metrics.DISK_INODES, {labels: each.f_files for labels, each in with_inodes.items()})
        replace(
            metrics.DISK_AVAILABLE_INODES, {labels: each.f_favail for labels, each in with_inodes.items()}
        )
