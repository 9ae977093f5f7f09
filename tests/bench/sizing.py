"""Back-tests the report's rule beside those of KRR and VPA, on a trace of the Grid Workloads Archive.

The trace is GWA-T-12, by Bitbrains IT Services. Give its directory, or set ALLOCSCOPE_TRACE to it: each
folder of CSV files in it is one month, with a file for each machine. The peers' rules are written here from
their documentation.
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np

from allocscope.report.advice import Evidence, Policy, advise
from allocscope.report.cluster import Group, GroupKey, TaskSpec
from allocscope.report.demand import Readings, TaskPool
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.windows import DAY, HOUR

STEP = 300
PER_HOUR, PER_DAY = HOUR // STEP, DAY // STEP
LEARN_DAYS, HOLD_DAYS = 14, 7
# So large that every piece of advice is a cut, and none is left out as too small to matter.
OVERSIZED = TaskSpec("task", cpu=10**9, memory=10**9, driver="docker")
POLICY = Policy(headroom=20, min_history=2 * DAY, least_cpu=10)


def weeks_of(folder, machines, scale):
    """For each machine and week: its MHz and MB in the days before it, and in the week. NaN is a gap."""
    tables = [
        np.loadtxt(path, delimiter=";", skiprows=1, usecols=(0, 3, 6), ndmin=2)
        for path in sorted(folder.glob("*.csv"))[:machines]
    ]
    start = min(table[0, 0] for table in tables if len(table))
    for table in filter(len, tables):
        steps = np.round((table[:, 0] - start) / STEP).astype(int)
        use = np.full((2, steps.max() + 1), np.nan)
        use[:, steps] = table[:, 1:].T * [[scale], [scale / 1024]]
        for day in range(LEARN_DAYS, use.shape[1] // PER_DAY - HOLD_DAYS + 1, HOLD_DAYS):
            learn = use[:, (day - LEARN_DAYS) * PER_DAY : day * PER_DAY]
            hold = use[:, day * PER_DAY : (day + HOLD_DAYS) * PER_DAY]
            # A machine that was off, or mostly missing, tells nothing about any rule.
            if all(np.isfinite(each).mean() > 0.5 for each in (learn, hold)) and np.nanmax(learn, 1).all():
                yield learn, hold


def ours(mhz, mb):
    """From what the report reads: each hour's mean and busiest five minutes, and its peak of memory."""
    hours = mhz.reshape(-1, PER_HOUR)
    peaks = np.nanmax(mb.reshape(-1, PER_HOUR), 1)
    pools = {}
    for resource, figures in ((CPU, (np.nanmean(hours, 1), np.nanmax(hours, 1))), (MEMORY, (peaks, peaks))):
        pools[resource] = TaskPool(len(peaks), HOUR, by_run=False)
        pools[resource].add(Readings(*figures, {}, []))
    off, on = (
        advise(
            Group(GroupKey("", "", ""), "", "service", oversubscribed=each),
            OVERSIZED,
            Evidence(pools),
            POLICY,
        )
        for each in (False, True)
    )
    return off.cpu.value, off.memory.value, on.memory.value, on.memory_max.value


def krr(mhz, mb):
    return np.nanpercentile(mhz, 95), 1.15 * np.nanmax(mb)


def vpa(mhz, mb):
    """p90 of the last eight days, in which a sample's weight halves each day, plus 15%."""

    def decayed_p90(values, per_day):
        values = values[-8 * per_day :]
        weights = np.where(np.isnan(values), 0, 2 ** (np.arange(len(values)) / per_day))
        order = np.argsort(values)
        return np.nan_to_num(values[order][np.searchsorted(weights[order].cumsum(), 0.9 * weights.sum())])

    return 1.15 * decayed_p90(mhz, PER_DAY), 1.15 * decayed_p90(np.nanmax(mb.reshape(-1, PER_DAY), 1), 1)


def table(folder, machines, scale):
    weeks = list(weeks_of(folder, machines, scale))
    mhz, mb = np.array([hold for _, hold in weeks]).transpose(1, 0, 2)
    (cpu, limit, memory, memory_max), (krr_cpu, krr_mb), (vpa_cpu, vpa_mb) = (
        np.array([rule(*learn) for learn, _ in weeks], float).T for rule in (ours, krr, vpa)
    )

    def of_cpu(reserved):
        return reserved.sum() / np.nanmean(mhz, 1).sum(), (mhz > reserved[:, None]).sum() / np.isfinite(
            mhz
        ).sum()

    def of_memory(reserved, enforced):
        return reserved.sum() / np.nanmean(mb, 1).sum(), (np.nanmax(mb, 1) > enforced).mean()

    print(
        f"\n{folder.name}: {len(weeks):,} machine-weeks{f', with all use times {scale:g}' * (scale != 1)}.\n"
    )
    print(
        "| Rule | Reserved over used | Passed | Reserved, beside KRR | Passed, beside KRR |"
        "\n|---|--:|--:|--:|--:|"
    )
    cpu_rows = {"CPU: KRR": of_cpu(krr_cpu), "CPU: VPA": of_cpu(vpa_cpu), "CPU: allocscope": of_cpu(cpu)}
    memory_rows = {
        "Memory: KRR": of_memory(krr_mb, krr_mb),
        "Memory: VPA": of_memory(vpa_mb, vpa_mb),
        "Memory: allocscope": of_memory(limit, limit),
        "Memory: allocscope, with `memory_max`": of_memory(memory, memory_max),
    }
    for rows, of_what in ((cpu_rows, "time"), (memory_rows, "weeks")):
        peer = next(iter(rows.values()))
        for name, (reserved, passed) in rows.items():
            beside = f"{reserved / peer[0]:.2f} | {passed / peer[1]:.2f}"
            print(f"| {name} | {reserved:.2f} | {passed:.1%} of the {of_what} | {beside} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, default=os.environ.get("ALLOCSCOPE_TRACE"))
    parser.add_argument("--machines", type=int, help="take only so many of each month")
    parser.add_argument("--scale", type=float, default=1, help="multiply all use by this")
    args = parser.parse_args()
    if not args.trace:
        print("Not run: set ALLOCSCOPE_TRACE to the directory of the GWA-T-12 trace.")
        return
    if not (folders := sorted({path.parent for path in args.trace.rglob("*.csv")})):
        parser.error(f"there is no CSV file below {args.trace}")
    print(f"Each rule learns on {LEARN_DAYS} days, and its figure is held for the next {HOLD_DAYS}.")
    with warnings.catch_warnings():
        # NumPy warns of each hour without a sample.
        warnings.simplefilter("ignore", RuntimeWarning)
        for folder in folders:
            table(folder, args.machines, args.scale)


if __name__ == "__main__":
    main()
