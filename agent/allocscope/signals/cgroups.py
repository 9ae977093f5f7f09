"""Memory, throttling and pressure, from the cgroups that each task has to itself."""

import math
import mmap
import os
from collections import defaultdict
from collections.abc import Mapping

from allocscope.attribution import ids
from allocscope.attribution.ledger import Account
from allocscope.attribution.levels import Levels, Values
from allocscope.kernel.cgroupfs import UNIFIED, Hierarchies, MemoryUse, read_memory_use
from allocscope.kernel.layouts import U32, integers
from allocscope.kernel.layouts.cgroups import MEMBER, WATCH, Member, Watch
from allocscope.kernel.small_files import read_small_file
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.nomad.task_cgroup import own_cgroup
from allocscope.signals.signal import Context, Signal

# A peak is served for one to two such spans.
PEAK_SECONDS = 120
# A task enters its cgroups late, so after a start it is looked for at every tick, and then at every reading.
_EAGER_SECONDS, _SEARCH_SECONDS = 4, 60
# The kernel sums memory.stat up to 2 s late, so it is read again after the last change.
_SETTLING_SECONDS = 3
_STALE_SECONDS = 600
_UNLIMITED_BYTES = 1 << 62

_GAUGES = (
    metrics.MEMORY_WORKING_SET,
    metrics.MEMORY_UNRECLAIMABLE,
    metrics.MEMORY_CACHE,
    metrics.TASK_MEMORY_SHARED,
    metrics.MEMORY_LIMIT,
    metrics.MEMORY_PEAK,
)
_THROTTLING = {
    "periods": metrics.CPU_PERIODS,
    "throttled_periods": metrics.CPU_THROTTLED_PERIODS,
    "throttled_time": metrics.CPU_THROTTLED_SECONDS,
}
_PRESSURES = ("io_some", "io_full", "memory_some", "memory_full", "cpu_some", "cpu_full")


class TaskMemory:
    """One task's memory, with the highest that it has lately been."""

    __slots__ = ("earlier_peak", "peak", "reclaimable", "use", "watermark")

    def __init__(self) -> None:
        self.use: MemoryUse | None = None
        self.peak = self.earlier_peak = self.watermark = self.reclaimable = 0

    def read(self, hierarchies: Hierarchies, directory: str, usage: int, watermark: int) -> None:
        """Observe the cgroup's files, a moment after the probe saw `usage` and `watermark`."""
        use = read_memory_use(directory)
        if watermark > self.watermark:
            # What the task has freed in that moment would pass for cache, and hide the spike.
            usage = min(usage, hierarchies.read_charge(directory))
        self.observe(use, usage, watermark)

    def observe(self, use: MemoryUse | None, usage: int, watermark: int) -> None:
        """`usage` is the cgroup's whole charge, and `watermark` the highest ever. No `use`: it has ended."""
        unreclaimable = use.unreclaimable if use else 0
        reclaimable = max(use.cache if use else 0, usage - unreclaimable)
        self.peak = max(self.peak, unreclaimable)
        # A new record shows even a spike between two looks. It includes the cache of that moment.
        if watermark > self.watermark:
            self.peak = max(self.peak, watermark - max(reclaimable, self.reclaimable))
        self.use, self.watermark, self.reclaimable = use, watermark, reclaimable

    def age(self) -> None:
        self.earlier_peak, self.peak = self.peak, self.use.unreclaimable if self.use else 0

    def values(self, usage: int, limit: int) -> Values:
        use, peak = self.use, max(self.peak, self.earlier_peak)
        if not use:
            return None, None, None, None, None, peak or None
        working_set = max(0, usage - use.inactive_cache)
        hard_limit = limit if limit < _UNLIMITED_BYTES else None
        return working_set, use.unreclaimable, use.cache, use.shared or None, hard_limit, peak


class _Task:
    __slots__ = ("account", "changed", "cpu", "directory", "member", "memory", "read", "watch")

    def __init__(self, account: Account) -> None:
        self.account = account
        # The process by which its cgroups were found. None once they are empty.
        self.member: Member | None = None
        self.directory = ""
        # As the kernel has it, which takes a third of the room and compares at once.
        self.watch = bytes(WATCH.size)
        self.memory = TaskMemory()
        self.cpu: int | None = None
        # When it last did something, and when its memory.stat was read.
        self.changed = self.read = 0.0


class Cgroups(Signal):
    name = "cgroups"
    hook = "iterator"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hierarchies = Hierarchies()
        self._has_pressure = self._hierarchies.is_v2 and bool(read_small_file("/proc/pressure/cpu"))
        probe = self.loader.load(self.name)
        self._watches = probe.map("watches")
        self._list_members = probe.iterator("list_members")
        self._read_cgroups = probe.iterator("read_cgroups", only_thread=os.getpid())
        self._list_moved = probe.iterator("list_moved_memory", only_thread=os.getpid())
        self._levels = Levels(self.ledger, _GAUGES)
        self._tasks: dict[Owner, _Task] = self.ledger.new_table()
        self._watched: dict[int, _Task] = self.ledger.new_table()
        self._members: set[tuple[int, ...]] = set()
        self._started = self._aged = self.ledger.clock()
        self._named = self._searched = -math.inf

    def attach(self) -> None:
        self._namings = self.registry.namings

    def tick(self) -> None:
        now = self.ledger.clock()
        if self._since_naming(now) < _EAGER_SECONDS:
            self._search(now)
        if self._watched:
            for owner_id in integers(self._list_moved(), U32):
                if packed := self._watches.get(U32.pack(owner_id)):
                    task = self._watched[owner_id]
                    task.changed = now
                    self._update(task, packed, now)

    def read(self) -> None:
        now = self.ledger.clock()
        if self._since_naming(now) < _SEARCH_SECONDS or now - self._searched >= _SEARCH_SECONDS:
            self._search(now)
        if now - self._aged >= PEAK_SECONDS:
            self._aged = now
            self._age_peaks()
        self._read_cgroups()
        keys, values = self._watches.dump()
        cpu_of = self.ledger.by_owner(metrics.CPU_SECONDS).get
        for owner_id, packed in zip(integers(keys, U32), WATCH.split(values), strict=True):
            task = self._watched[owner_id]
            # Reading memory.stat is the costly part, and a task that has slept can do without.
            cpu = cpu_of(task.account.labels or b"")
            if packed != task.watch or cpu != task.cpu:
                task.cpu, task.changed = cpu, now
            if task.read < task.changed + _SETTLING_SECONDS or now - task.read >= _STALE_SECONDS:
                self._update(task, packed, now)

    def memory_use(self, owner_id: int) -> MemoryUse | None:
        task = self._watched.get(owner_id)
        return task.memory.use if task else None

    def unmeasured(self) -> Mapping[Metric, str]:
        mounts = self._hierarchies.mounts
        reasons: dict[Metric, str] = {}
        if "memory" not in mounts:
            reasons |= dict.fromkeys(_GAUGES, "the memory controller of cgroups is off")
        if "cpu" not in mounts:
            reasons |= dict.fromkeys(_THROTTLING.values(), "the cpu controller of cgroups is off")
        if not self._has_pressure:
            v2 = self._hierarchies.is_v2
            reasons[metrics.PRESSURE] = metrics.NO_PRESSURE if v2 else "a task's pressure needs cgroup v2"
        return reasons

    def _since_naming(self, now: float) -> float:
        if self._namings != self.registry.namings:
            self._namings, self._named = self.registry.namings, now
        return now - self._named

    def _search(self, now: float) -> None:
        """A task's cgroups are those of the oldest process of its latest start."""
        self._searched = now
        oldest = {each[4]: each for each in sorted(MEMBER.iter_unpack(self._list_members()), reverse=True)}
        for member in map(Member._make, set(oldest.values()) - self._members):
            identity = self.registry.resolve(member.owner)
            owner, account = identity.owner, identity.account
            if not owner or not account:
                del oldest[member.owner]
            elif owner.role == "task" and not identity.superseded:
                self._watch(member, account)
        self._members = set(oldest.values())

    def _watch(self, member: Member, account: Account) -> None:
        directories = self._own_directories(member, account.owner)
        try:
            # A cgroup's id is the inode number of its directory.
            own_ids = [os.stat(directory).st_ino if directory else 0 for directory in directories]
        except OSError:
            return
        if not any(own_ids):
            return
        task = self._tasks.get(account.owner)
        if not task:
            task = self._tasks[account.owner] = _Task(account)
            account.holders += 1
        self._unwatch(task)
        watch = Watch(member.memory, member.cpu, member.unified, *own_ids)
        if not self._watches.put(U32.pack(member.owner), WATCH.pack(*watch)):
            self.ledger.drop("cgroups")
            return
        self._watched[member.owner] = task
        task.member, task.directory = member, directories[0]

    def _own_directories(self, member: Member, owner: Owner) -> list[str]:
        """For memory, CPU and pressure. Each is empty unless the task has that cgroup to itself."""
        paths = defaultdict(str, self._hierarchies.paths_of(member.pid))
        has_executor = bool(self.registry.owner(ids.make_id(member.owner >> ids.ROLE_BITS, "executor")))
        directories = []
        for controller, file in ("memory", "memory.stat"), ("cpu", "cpu.stat"), (UNIFIED, "cpu.pressure"):
            own = own_cgroup(paths[controller], owner.alloc_id, owner.task, has_executor=has_executor)
            directory = self._hierarchies.mounts[controller] + own if own else ""
            directories.append(directory if own and os.path.exists(f"{directory}/{file}") else "")
        return directories

    def _unwatch(self, task: _Task) -> None:
        if task.member:
            self._watches.delete(U32.pack(task.member.owner))
            del self._watched[task.member.owner]
            self._members.discard(task.member)
            task.member = None

    def _update(self, task: _Task, packed: bytes, now: float) -> None:
        before, watch = _unpacked(task.watch), _unpacked(packed)
        # What a cgroup had counted before allocscope started is left out.
        older = task.member and task.member.start < self._started * 1e9
        if watch.memory_id != before.memory_id:
            task.memory.watermark = watch.watermark * mmap.PAGESIZE if older else 0
            task.memory.reclaimable = 0
        usage, watermark = watch.usage * mmap.PAGESIZE, watch.watermark * mmap.PAGESIZE
        if watch.populated and task.directory:
            task.memory.read(self._hierarchies, task.directory, usage, watermark)
        else:
            task.memory.observe(None, usage, watermark)
        if watch.has_quota:
            start = before if before.cpu_id == watch.cpu_id else watch if older else Watch()
            for field, metric in _THROTTLING.items():
                self.ledger.cell(task.account, metric).add(_rise(start, watch, field))
        if watch.unified_id:
            start = before if before.unified_id == watch.unified_id else watch if older else Watch()
            for field in _PRESSURES:
                if rise := _rise(start, watch, field):
                    self.ledger.cell(task.account, metrics.PRESSURE, *field.split("_")).add(rise)
        task.watch, task.read = packed, now
        self._publish(task, watch)
        if not watch.populated:
            self._unwatch(task)

    def _publish(self, task: _Task, watch: Watch) -> None:
        values = task.memory.values(watch.usage * mmap.PAGESIZE, watch.limit * mmap.PAGESIZE)
        self._levels.set(task.account.owner, task.account, values)

    def _age_peaks(self) -> None:
        for owner, task in list(self._tasks.items()):
            task.memory.age()
            if task.member or task.memory.earlier_peak:
                self._publish(task, _unpacked(task.watch))
            else:
                self._levels.remove(owner)
                self._tasks.pop(owner).account.holders -= 1


def _unpacked(watch: bytes) -> Watch:
    return Watch._make(WATCH.unpack(watch))


def _rise(start: Watch, end: Watch, field: str) -> int:
    return max(0, int(getattr(end, field) - getattr(start, field)))
