"""Recording rules: the few series that are worth keeping for months. Nothing else here depends on them."""

from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from dashboards.promql import OVERHEAD, RECENT, STATEDB, TASK, Scope

ALL = Scope()
GROUP = "namespace, nomad_job, task_group"


def record(level: str, name: str, operation: str, expression: str) -> dict[str, str]:
    return {"record": f"{level}:{PREFIX}{name.removesuffix('_total')}:{operation}", "expr": expression}


def of_nodes() -> list[dict[str, str]]:
    def rate(metric: Metric, *matchers: str, name: str = "") -> dict[str, str]:
        per_second = RECENT.rate(ALL.node(metric, *matchers))
        expression = f"sum without ({', '.join(metric.labels)}) ({per_second})"
        return record("instance_role", name or metric.name, "rate5m", expression)

    def cores(roles: str) -> str:
        return f"sum without (role) ({RECENT.rate(ALL.node(metrics.CPU_SECONDS, roles))})"

    return [
        rate(metrics.CPU_SECONDS),
        rate(metrics.CONSUL_REQUESTS),
        rate(metrics.CONSUL_RESPONSE_BYTES),
        rate(metrics.PROC_SCANS),
        rate(metrics.FSYNCS, STATEDB, name="statedb_syncs"),
        record(
            "instance",
            "overhead_cpu_per_task_cpu",
            "ratio_rate5m",
            f"{cores(OVERHEAD)} / ({cores(TASK)} > 0)",
        ),
    ]


def of_task_groups() -> list[dict[str, str]]:
    def fleet(name: str, operation: str, expression: str) -> dict[str, str]:
        return record("task_group", name, operation, ALL.total(expression, GROUP))

    def rate(metric: Metric) -> dict[str, str]:
        return fleet(metric.name, "rate5m", RECENT.rate(ALL.job(metric)))

    return [
        fleet("task_cpu_hertz", "rate5m", ALL.hertz(RECENT.rate(ALL.job(metrics.CPU_SECONDS, TASK)))),
        fleet(metrics.CPU_RESERVED.name, "sum", ALL.job(metrics.CPU_RESERVED)),
        fleet("task_memory_anon_bytes", "sum", ALL.job(metrics.MEMORY_ANON, TASK)),
        fleet(metrics.MEMORY_RESERVED.name, "sum", ALL.job(metrics.MEMORY_RESERVED)),
        rate(metrics.CONSUL_RESPONSE_BYTES),
        rate(metrics.PROC_SCANS),
    ]


def groups() -> list[dict[str, object]]:
    return [
        {"name": "allocscope-nodes", "rules": of_nodes()},
        {"name": "allocscope-task-groups", "rules": of_task_groups()},
    ]
