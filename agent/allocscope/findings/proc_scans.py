"""proc-scans."""

from allocscope.findings import thresholds
from allocscope.findings.finding import (
    Advice,
    Finding,
    History,
    for_version,
    ranked,
    severity_of,
    times_over,
)
from allocscope.model import metrics
from allocscope.model.units import count, number
from allocscope.model.window import Window

_SEARCHES = "reads all of /proc every 5 s to find its task's children"
_REPLACE = " Then replace the allocations: running executors do not change."
_AS_ROOT = "Run the client as root, so that tasks get cgroups"
_HISTORY: History = (
    (
        (0,),
        f"On {{nomad}}, a raw_exec or qemu executor without a cgroup {_SEARCHES}.",
        f"Upgrade to Nomad 0.9.4 or later and run the client as root, or use the exec driver.{_REPLACE}",
    ),
    (
        (0, 9, 0),
        f"On {{nomad}}, every raw_exec and qemu executor {_SEARCHES}, even if it has a cgroup.",
        f"Upgrade to Nomad 0.9.4 or later.{_REPLACE}",
    ),
    (
        (0, 9, 4),
        f"On {{nomad}}, an executor that could not create a freezer cgroup {_SEARCHES}.",
        f"{_AS_ROOT}, and leave raw_exec's no_cgroups unset.{_REPLACE}",
    ),
    (
        (1, 0, 0),
        f"On {{nomad}}, an executor without a cgroup {_SEARCHES}. That is raw_exec with no_cgroups = true"
        " or on a client that is not root, and qemu always.",
        f"Remove no_cgroups and run the client as root, or upgrade to Nomad 1.7 or later.{_REPLACE}",
    ),
    (
        (1, 7, 0),
        "Executors of {nomad} do not scan, so these probably still run a binary from before an upgrade.",
        "Replace their allocations with 'nomad alloc stop', or drain the node.",
    ),
    (
        (1, 9, 7),
        "On {nomad} without cgroups, an executor runs pgrep for each of its task's processes at every"
        " collection_interval.",
        f"{_AS_ROOT}, raise telemetry.collection_interval, or upgrade to Nomad 1.10.2 or later.{_REPLACE}",
    ),
    (
        (1, 10, 2),
        "On {nomad} without cgroups, an executor runs pgrep for each of its task's processes, as long as"
        " publish_allocation_metrics is on.",
        f"{_AS_ROOT}, or turn telemetry.publish_allocation_metrics off.{_REPLACE}",
    ),
)
_ANY_VERSION = Advice(
    "An executor without a cgroup searches all of /proc for its task's children.",
    f"{_AS_ROOT}, and leave raw_exec's no_cgroups unset.{_REPLACE}",
)
_OTHERS = Advice(
    "Something lists all processes in a loop, such as a script check around ps, pgrep or pidof.",
    "'allocscope explain' with the allocation or PID shows what scans. Have it read a pid file or"
    " cgroup.procs, or run less often.",
)


def proc_scans(window: Window) -> Finding | None:
    by_role = window.increase(metrics.PROC_SCANS, node=True).by("role")
    by_executors = by_role.get("executor", 0)
    by_others = sum(by_role.values()) - by_executors
    executor_excess = times_over(window, by_executors, thresholds.EXECUTOR_SCANS_PER_SECOND)
    overall = times_over(window, by_executors + by_others, thresholds.PROC_SCANS_PER_SECOND)
    if max(executor_excess, overall) < 1:
        return None

    # Beside scanning executors, someone's `top` is not worth naming.
    others_matter = overall >= 1 and (executor_excess < 1 or by_others >= by_executors / 4)
    roles = tuple(by_role) if others_matter else ("executor",)
    scans = window.increase(metrics.PROC_SCANS).where(role=roles).by_owner()
    opens = window.increase(metrics.PROC_OPENS).by_owner()
    cpu = window.increase(metrics.CPU_SECONDS).by_owner()
    total = sum(by_role[role] for role in roles)
    opened = sum(opens.get(owner, 0) for owner in scans) / window.seconds
    evidence = [f"They open {number(opened)} files a second there"]
    if not window.probe_problem("usage"):
        evidence[0] += f", and use {sum(cpu.get(owner, 0) for owner in scans) / window.seconds:.1%} of a core"
    advice = for_version(window, _HISTORY, _ANY_VERSION) if executor_excess >= 1 else []
    return Finding(
        severity_of(overall),
        max(executor_excess, overall),
        f"All of /proc is listed {number(total / window.seconds)} times a second, by"
        f" {count(len(scans), 'owner' if others_matter else 'executor')}.",
        evidence,
        [*advice, _OTHERS] if others_matter else advice,
        ranked(
            window,
            scans,
            lambda owner: f"{count(scans[owner], 'scan')}, {count(opens.get(owner, 0), 'open')}",
        ),
    )
