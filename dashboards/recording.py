"""Recording rules: the few series that are worth keeping for months. Nothing else here depends on them."""

from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from dashboards.promql import CLUSTER_LABELS, GROUP, OVERHEAD, RECENT, STATEDB, TASK, Scope, copied

ALL = Scope()


def record(level: str, name: str, operation: str, expression: str) -> dict[str, str]:
    return {"record": f"{level}:{PREFIX}{name.removesuffix('_total')}:{operation}", "expr": expression}


def ours(metric: Metric, level: str, roles: str = "", *matchers: str) -> str:
    """A metric's rate or value under our own labels, even where a target's labels have renamed them."""
    select, labels = (ALL.job, [*GROUP.split(", "), "role"]) if level == "job" else (ALL.node, ["role"])
    either = [(roles, 'exported_role=""'), (f"exported_{roles}",)] if roles else [()]
    expression = " or ".join(RECENT.value(metric, select(metric, *each, *matchers)) for each in either)
    for label in labels:
        expression = copied(expression, f"exported_{label}", label)
    return expression


def of_nodes() -> list[dict[str, str]]:
    def rate(metric: Metric, *matchers: str, name: str = "") -> dict[str, str]:
        without = ", ".join((*metric.labels, "exported_role"))
        expression = f"sum without ({without}) ({ours(metric, 'node', '', *matchers)})"
        return record("instance_role", name or metric.name, "rate5m", expression)

    def cores(roles: str) -> str:
        return f"sum without (role, exported_role) ({ours(metrics.CPU_SECONDS, 'node', roles)})"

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
        return record(
            "task_group", name, operation, ALL.total(expression, ", ".join((*CLUSTER_LABELS, GROUP)))
        )

    def summed(metric: Metric) -> dict[str, str]:
        return fleet(metric.name, "rate5m" if metric.kind == "counter" else "sum", ours(metric, "job"))

    def whole(use: str) -> str:
        """A sum with an unmeasured task in it would pass for low use."""
        unmeasured = f"{ours(metrics.TASK_UNMEASURED, 'job')} > 0"
        return f"({use}) unless on ({', '.join(CLUSTER_LABELS)}, {GROUP}) {unmeasured}"

    return [
        fleet("task_cpu_hertz", "rate5m", whole(ALL.hertz(ours(metrics.CPU_SECONDS, "job", TASK)))),
        summed(metrics.CPU_RESERVED),
        fleet("task_memory_anon_bytes", "sum", whole(ours(metrics.MEMORY_ANON, "job", TASK))),
        summed(metrics.MEMORY_RESERVED),
        summed(metrics.CONSUL_RESPONSE_BYTES),
        summed(metrics.PROC_SCANS),
    ]


def groups() -> list[dict[str, object]]:
    return [
        {"name": "allocscope-nodes", "rules": of_nodes()},
        {"name": "allocscope-task-groups", "rules": of_task_groups()},
    ]
