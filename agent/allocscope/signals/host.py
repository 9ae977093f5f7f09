"""The host's size, and how much of it is in use."""

import os
import re
from collections.abc import Mapping

from allocscope.attribution.ledger import Ledger
from allocscope.kernel.small_files import read_small_file
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.signals.signal import Context, Signal

_MEMORY = re.compile(rb"(MemTotal|MemAvailable): +(\d+) kB")
_PRESSURE = re.compile(r"(some|full) .* total=(\d+)")

Totals = Mapping[tuple[str, ...], int]


class KernelCounter:
    """Serves totals that the kernel has kept since boot as a counter that starts with allocscope."""

    def __init__(self, ledger: Ledger, metric: Metric) -> None:
        self._ledger = ledger
        self._metric = metric
        self._totals: Totals = {}

    def update(self, totals: Totals) -> None:
        # The kernel's iowait can step back.
        totals = {labels: max(total, self._totals.get(labels, 0)) for labels, total in totals.items()}
        for labels, total in totals.items():
            self._ledger.count(self._metric, total - self._totals.get(labels, total), *labels)
        self._totals = totals


class Host(Signal):
    name = "host"
    hook = "files"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._cpu = KernelCounter(self.ledger, metrics.HOST_CPU_SECONDS)
        self._pressure = KernelCounter(self.ledger, metrics.HOST_PRESSURE)
        self._has_pressure = bool(_pressures())

    def read(self) -> None:
        memory = dict(_MEMORY.findall(read_small_file("/proc/meminfo")))
        pid_limit = min(
            int(read_small_file(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max")
        )
        for metric, value in (
            (metrics.HOST_CORES, os.sysconf("SC_NPROCESSORS_ONLN")),
            (metrics.HOST_MEMORY, 1024 * int(memory[b"MemTotal"])),
            (metrics.HOST_MEMORY_AVAILABLE, 1024 * int(memory[b"MemAvailable"])),
            (metrics.HOST_THREAD_LIMIT, pid_limit),
        ):
            self.ledger.replace(metric, {(): value})
        self._cpu.update(_cpu_times())
        self._pressure.update(_pressures())

    def unmeasured(self) -> Mapping[Metric, str]:
        return {} if self._has_pressure else {metrics.HOST_PRESSURE: metrics.NO_PRESSURE}


def _cpu_times() -> Totals:
    ticks = map(int, read_small_file("/proc/stat").split(maxsplit=9)[1:9])
    user, nice, system, idle, iowait, irq, softirq, steal = ticks
    modes = {"busy": user + nice + system + irq + softirq, "idle": idle, "iowait": iowait, "steal": steal}
    return {(mode,): time * 10**9 // os.sysconf("SC_CLK_TCK") for mode, time in modes.items()}


def _pressures() -> Totals:
    return {
        (resource, extent): 1000 * int(microseconds)
        for resource in ("cpu", "memory", "io")
        for extent, microseconds in _PRESSURE.findall(read_small_file(f"/proc/pressure/{resource}").decode())
    }
