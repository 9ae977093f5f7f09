"""Known series for Prometheus to be backfilled with, and what SciPy makes of the same readings."""

import uuid
from collections import defaultdict

import numpy as np
from scipy import stats

from allocscope.model.labels import label_text

END = 1_750_032_000
MINUTE, HOUR, DAY = 60, 3600, 86400
WINDOWS = {
    "1 Hr": (HOUR, 30),
    "1 Day": (DAY, 5 * MINUTE),
    "7 Day": (7 * DAY, 30 * MINUTE),
    "30 Day": (30 * DAY, HOUR),
    "90 Day": (90 * DAY, 6 * HOUR),
}
NOMAD = "nomad_client_allocs_"
MB = 2**20


def scrapes(since, until=0, every=15):
    """Times from `since` to `until` seconds before the end. None falls on the border of a step."""
    return np.arange(END - since + 7, END - until, every)


class History:
    def __init__(self):
        # Each as (metric, labels, times, values).
        self.stored = []
        # By (namespace, job, group), then allocation: each task's (times, MHz).
        self.truth = defaultdict(lambda: defaultdict(list))

    def series(self, metric, labels, times, values):
        labels = {name: value for name, value in {"env": "main", **labels}.items() if value}
        self.stored.append((metric, labels, times, np.broadcast_to(values, times.shape)))

    def task(self, key, alloc, times, mhz, *, reserved=None, clock=None, counted=True, more=None, **labels):
        """As Nomad publishes it. With a `clock` there is only the percentage. `more` has further metrics."""
        namespace, job, group = key
        labels = {
            "job": "nomad",
            "exported_job": job,
            "namespace": namespace,
            "task_group": group,
            "task": "main",
            "alloc_id": alloc_id(key, alloc),
            "host": "departed",
            **labels,
        }
        mhz = np.broadcast_to(np.asarray(mhz, float), times.shape)
        self.series(NOMAD + "cpu_total_percent", labels, times, mhz / (clock or 3100) * 100)
        if not clock:
            self.series(NOMAD + "cpu_total_ticks", labels, times, mhz)
        if reserved is not None:
            self.series(NOMAD + "cpu_allocated", labels, times, reserved)
        for metric, values in (more or {}).items():
            self.series(NOMAD + metric, labels, times, values)
        if counted:
            self.truth[key][alloc].append((times, mhz))

    def counter(self, key, alloc, times, seconds, *, reserved, instance, task="main", more=None):
        """As allocscope serves it. `seconds` is None for a task that has no counter."""
        target = {"job": "allocscope", "instance": instance, "alloc_id": alloc_id(key, alloc)}
        about = dict(zip(("namespace", "nomad_job", "task_group"), key, strict=True))
        if task == "main":
            self.series("allocscope_alloc_info", {**target, **about}, times, 1)
        figures = {"task_cpu_reserved_hertz": np.multiply(reserved, 1e6), "cpu_seconds_total": seconds}
        for metric, values in (figures | (more or {})).items():
            own = {} if metric.startswith("task_") else {"role": "task"}
            own |= {"resource": "memory", "extent": "full"} if "pressure" in metric else {}
            if values is not None:
                self.series(f"allocscope_{metric}", {**target, "task": task, **own}, times, values)
        helper = {**target, "task": task, "role": "executor"}
        self.series("allocscope_cpu_seconds_total", helper, times, (times - times[0]) * 0.5)

    def node(self, instance, times, *, mhz=None, node_id="", measuring=1):
        target = {"job": "allocscope", "instance": instance}
        self.series("allocscope_probe_up", {**target, "probe": "usage", "hook": "iter"}, times, measuring)
        self.series("allocscope_node_info", {**target, "node_id": node_id}, times, 1)
        if mhz:
            self.series("allocscope_node_core_hertz", target, times, mhz * 1e6)

    def write(self, path):
        with path.open("w") as file:
            for metric, labels, times, values in sorted(self.stored, key=lambda series: series[0]):
                name = f"{metric}{{{label_text(labels, labels.values()).decode()}}}"
                points = zip(times.tolist(), values.tolist(), strict=True)
                file.writelines(f"{name} {value} {time}\n" for time, value in points)
            file.write("# EOF\n")
        return path

    def expected(self, key, title, end=END, step=None):
        span, usual_step = WINDOWS[title]
        step = step or usual_step
        samples, peaks, steps = [], [], set()
        for tasks in self.truth[key].values():
            means, highest = defaultdict(float), defaultdict(float)
            for times, mhz in tasks:
                readings = defaultdict(list)
                for time, value in zip(times.tolist(), mhz.tolist(), strict=True):
                    if end - span < time <= end and np.isfinite(value):
                        readings[(end - time) // step].append(value)
                for index, values in readings.items():
                    means[index] += sum(values) / len(values)
                    highest[index] += max(values)
            samples += means.values()
            peaks += highest.values()
            steps |= means.keys()
        return {
            f"{title} Mean": stats.tmean(samples),
            f"{title} p50": stats.scoreatpercentile(samples, 50),
            f"{title} p95": stats.scoreatpercentile(samples, 95),
            f"{title} Max": max(peaks),
            f"{title} Std Dev": stats.tstd(samples),
            f"{title} Kurtosis": stats.kurtosis(samples, bias=False),
            f"{title} Skewness": stats.skew(samples, bias=False),
            f"{title} Samples": len(samples),
            f"{title} Coverage": len(steps) / (span // step),
        }


def alloc_id(key, name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr((key, name))))
