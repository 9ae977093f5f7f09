"""proc-scans."""

from allocscope.findings.finding import Advice, Finding, severity_of, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer
from allocscope.findings.readings import of_a_core
from allocscope.findings.versions import History, for_version
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, number
from allocscope.model.window import Window

# An executor with a cgroup never scans; one without scans every 5 s. This is three of those.
EXECUTORS = Limit("executors", 0.5, "listings of /proc a second by executors")
# `top`, `ps` and monitoring agents together stay near 1.
ALL = Limit("all", 5, "listings a second by everyone together")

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
        f"Upgrade to Nomad 0.9.4 or later, and run the client as root.{_REPLACE}",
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
        "Executors of {nomad} do not scan, so these possibly still run a binary from before an upgrade. Late"
        " Enterprise releases of 1.7 and 1.8 also run pgrep where they have no cgroups.",
        f"{_AS_ROOT}, and replace the allocations with 'nomad alloc stop'.",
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
    "Something lists all processes again and again, possibly ps, pgrep or pidof in a loop or a script check.",
    "'allocscope explain' with the allocation or PID shows what scans. Have it read a pid file or"
    " cgroup.procs, or run less often.",
)


def _scans(window: Window, *, node: bool) -> dict[Owner, float]:
    """A task's own PID namespace is small. That of a Nomad in a container holds all of its tasks."""
    small = window.increase(metrics.PROC_NAMESPACE_SCANS, node=node).without(role="executor").by_owner()
    scans = window.increase(metrics.PROC_SCANS, node=node).by_owner()
    return {owner: n - small.get(owner, 0) for owner, n in scans.items() if n > small.get(owner, 0)}


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    by_role = _scans(window, node=True)
    by_executors = by_role.get(Owner("executor"), 0)
    by_others = sum(by_role.values()) - by_executors
    executor_excess = inquiry.times_over(by_executors, EXECUTORS)
    overall = inquiry.times_over(by_executors + by_others, ALL)
    if max(executor_excess, overall) < 1:
        return None

    # Beside scanning executors, someone's `top` is not worth naming.
    others_matter = overall >= 1 and (executor_excess < 1 or by_others >= by_executors / 4)
    total = by_executors + by_others * others_matter
    scans = {
        owner: n
        for owner, n in _scans(window, node=False).items()
        if others_matter or owner.role == "executor"
    }
    opens = {} if window.unknown(metrics.PROC_OPENS) else window.increase(metrics.PROC_OPENS).by_owner()
    evidence = []
    if opened := sum(opens.get(owner, 0) for owner in scans):
        evidence.append(f"They open {number(opened / window.seconds)} files a second there")
    if not window.unknown(metrics.CPU_SECONDS):
        cores = window.rate(metrics.CPU_SECONDS).by_owner()
        evidence.append(f"They use {of_a_core(sum(cores.get(owner, 0) for owner in scans))} in all")

    def describe(of: Summer[Owner]) -> str:
        return count(of(scans), "scan") + (f", {count(of(opens), 'open')}" if of(opens) else "")

    culprits = inquiry.rank(scans, describe, total)
    mostly_executors = executor_excess >= 1 and by_executors >= total / 2
    advice = for_version(window, _HISTORY, _ANY_VERSION) if executor_excess >= 1 else []
    return Finding(
        severity_of(overall),
        "executors" if mostly_executors else "all",
        max(executor_excess, overall),
        f"The executors of {who(culprits)} keep listing all processes."
        if mostly_executors
        else f"{who(culprits)} keeps listing all processes.",
        f"All of /proc is listed {number(total / window.seconds)} times a second, by"
        f" {count(len(scans), *(('process', 'processes') if others_matter else ('executor',)))}.",
        [*advice, _OTHERS] if others_matter else advice,
        culprits,
        evidence,
    )


KIND = Kind(
    "proc-scans",
    "/proc is scanned again and again",
    {"executors": "Mostly Nomad's executors scan.", "all": "Mostly other processes scan."},
    (EXECUTORS, ALL),
    rule,
    needs=(metrics.PROC_SCANS,),
    follows=("script-checks",),
)
