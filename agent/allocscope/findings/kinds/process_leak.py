"""process-leak."""

from typing import NamedTuple

from allocscope.findings.events import agent_events
from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.growth import growth, time_left
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer, unmeasured_tasks
from allocscope.findings.readings import AGENT, percent
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.model.units import number
from allocscope.model.window import Window, values

ZOMBIES = Limit("zombies", 50, "zombies of one task or command")
COUNT = Limit("count", 100, "processes, threads or open files whose number grows steadily")
PACE = Limit("pace", 30, "more of them each minute")
HOURS = Limit("hours", 6, "hours left at that pace; more is only `info`")
FILES_SHARE = Limit("files-share", 0.9, "of a process's limit on open files, growing or not")

# How many processes, threads or files another program may take for each task that starts.
_FOR_A_TASK = 30
_RESTART = "A restart frees them for now."
_ADVICE = {
    "zombies": Advice(
        "A process starts children and never waits for them. Each ended child keeps its PID.",
        f"Make it wait for its children, or start the task under an init such as tini. {_RESTART}",
    ),
    "processes": Advice(
        "Processes are started faster than they end.",
        f"'ps --forest' shows which pile up, possibly checks or commands that hang. {_RESTART}",
    ),
    "threads": Advice(
        "Threads are started faster than they end.",
        f"A thread dump of the PID shows what they wait for. {_RESTART}",
    ),
    "files": Advice(
        "Files or sockets are opened and not closed. At its limit the process can open or accept no more.",
        "'ls -l /proc/PID/fd' shows what piles up. Close them, or raise the limit if they are needed."
        f" {_RESTART}",
    ),
}
_CALLERS = Advice(
    "Each open connection to the agent's API costs it a file or two, and the suspects keep opening more.",
    "Make the suspects close the log streams and blocking queries that they no longer need.",
)
_COUNTED = {"processes": metrics.PROCESSES, "threads": metrics.THREADS, "files": metrics.OPEN_FILES}


class _Leak(NamedTuple):
    cause: str
    counts: dict[Owner, float]
    pace: dict[Owner, float]
    seconds_left: float | None
    harmful: bool

    def describe(self, of: Summer[Owner]) -> str:
        pace = f", +{number(60 * of(self.pace))}/min" if of(self.pace) else ""
        return f"{number(of(self.counts))} {self.cause}{pace}"


def rule(inquiry: Inquiry) -> Finding | None:
    leaks = [_zombies(inquiry), _files_at_limit(inquiry), *(_growing(inquiry, cause) for cause in _COUNTED)]
    found = sorted((leak for leak in leaks if leak.counts), key=lambda leak: not leak.harmful)
    if not found:
        return None
    first = found[0]
    # Each process is a thread too, and holds files, so an owner is named only for the first of its leaks.
    cause_of = {owner: leak for leak in reversed(found) for owner in leak.counts}
    causes = {owner: leak.cause for leak in found for owner in leak.counts if cause_of[owner] is leak}
    leaders = inquiry.rank(first.counts, first.describe)
    # They have no share in what the headline is about.
    others = [
        party._replace(share=0)
        for leak in found[1:]
        for party in inquiry.rank(
            {owner: n for owner, n in leak.counts.items() if cause_of[owner] is leak}, leak.describe
        )
    ]
    noun = {"zombies": "zombie processes", "files": "open files"}.get(first.cause, first.cause)
    pace = 60 * sum(first.pace.get(owner, 0) for owner in first.counts)
    limits = inquiry.window.now(metrics.OPEN_FILES_LIMIT).by_owner() if first.cause == "files" else {}
    calls = {}
    if (agents := cause_of.get(AGENT)) and agents.cause == "files":
        opened = inquiry.window.rate(metrics.API_CONNECTIONS_OPENED)
        calls = opened.at_least(agents.pace.get(AGENT, 0) / 10).by_owner()
    suspects = inquiry.rank(
        calls, lambda of: f"opens {number(60 * of(calls))} connections a minute to the agent's API"
    )
    headline = f"{who(leaders)} piles up {noun}."
    if suspects and first.cause == "files" and leaders[0].name == "agent":
        headline = f"The Nomad agent piles up {noun}, probably for {who(suspects)}."
    evidence = [
        f"That is {percent(min(1, first.counts[owner] / limits[owner]))} of a limit of"
        f" {number(limits[owner])}"
        for owner in sorted(first.counts.keys() & limits.keys())[:1]
    ]
    if first.cause == "files" and not evidence:
        evidence = ["The time left is not known until a process has used a tenth of its limit"]
    return Finding(
        "warning" if first.harmful else "info",
        first.cause,
        max(first.counts.values()) / inquiry.limit(COUNT),
        headline,
        f"There are {number(sum(first.counts.values()))} {noun}"
        + (f", and {number(pace)} more each minute." if pace else ".")
        + time_left(
            first.seconds_left, "the limit is reached" if first.cause == "files" else "no PID is left"
        ),
        inquiry.advice_by_job(causes, _ADVICE) + [_CALLERS] * bool(suspects),
        leaders + others,
        evidence,
        suspects,
        seconds_left=first.seconds_left,
        causes=causes,
        harmless=[owner for owner in causes if not cause_of[owner].harmful],
    )


def _pace(window: Window, metric: Metric, lowest: float) -> dict[Owner, float]:
    owners = window.now(metric).at_least(lowest).by_owner()
    if not owners:
        return {}
    pace = growth(window, lambda sample: values(sample, metric).at_least(min(lowest, 5)).by_owner())
    return {owner: pace[owner] for owner in owners.keys() & pace.keys()}


def _pids_left(window: Window, pace: float) -> float | None:
    limit = window.now(metrics.HOST_THREAD_LIMIT).total()
    used = sum(window.now(each, node=True).total() for each in (metrics.THREADS, metrics.ZOMBIES))
    return (limit - used) / pace if limit and pace else None


def _zombies(inquiry: Inquiry) -> _Leak:
    window, limit = inquiry.window, inquiry.limit(ZOMBIES)
    counts = inquiry.heeded(window.now(metrics.ZOMBIES).at_least(limit).by_owner())
    # A parent that is slow to wait has many for a moment.
    before = values(window.samples[-2], metrics.ZOMBIES).by_owner() if counts else {}
    counts = {owner: n for owner, n in counts.items() if owner in before}
    pace = _pace(window, metrics.ZOMBIES, limit) if counts else {}
    return _Leak("zombies", counts, pace, _pids_left(window, sum(pace.values())), harmful=True)


def _files_at_limit(inquiry: Inquiry) -> _Leak:
    window = inquiry.window
    limits = inquiry.heeded(window.now(metrics.OPEN_FILES_LIMIT).by_owner())
    files, processes = (
        window.now(each).by_owner() if limits else {} for each in (metrics.OPEN_FILES, metrics.PROCESSES)
    )
    # The limit is for one process, and the count for all of an owner's. The others may hold a few each.
    counts = {
        owner: files[owner]
        for owner, limit in limits.items()
        if inquiry.limit(FILES_SHARE) * limit <= files.get(owner, 0) <= limit + 16 * processes.get(owner, 1)
        and processes.get(owner, 1) <= 4
    }
    return _Leak("files", counts, {}, None, harmful=True)


def _growing(inquiry: Inquiry, cause: str) -> _Leak:
    window, metric = inquiry.window, _COUNTED[cause]
    # Two readings cannot tell steady growth from one jump.
    pace = _pace(window, metric, inquiry.limit(COUNT)) if len(window.samples) > 2 else {}
    # Nomad, Consul, the runtime and monitoring agents rightly grow with the tasks that arrive.
    arrivals = window.increase(metrics.TASK_STARTS, node=True).total()
    restarted = {AGENT} if pace and agent_events(window) else set()
    pace = {
        owner: rate
        for owner, rate in inquiry.heeded(pace).items()
        if rate >= inquiry.limit(PACE) / 60 + _FOR_A_TASK * arrivals / window.seconds * (owner.role != "task")
        and owner.process != "kernel"
        and owner not in restarted
    }
    if not pace:
        return _Leak(cause, {}, {}, None, harmful=False)
    now = window.now(metric).by_owner()
    left = _pids_left(window, sum(pace.values()))
    if cause == "files":
        limits = window.now(metrics.OPEN_FILES_LIMIT).by_owner()
        left = min(((limits[each] - now[each]) / pace[each] for each in pace if each in limits), default=None)
    # A task that has only just started may still be filling its pools.
    settled = pace.keys() - window.increase(metrics.TASK_STARTS).by_owner().keys()
    harmful = bool(settled) and left is not None and left <= 3600 * inquiry.limit(HOURS)
    return _Leak(cause, {owner: now[owner] for owner in pace}, pace, left, harmful)


KIND = Kind(
    "process-leak",
    "Processes, threads or open files pile up",
    {cause: advice.cause for cause, advice in _ADVICE.items()},
    (ZOMBIES, COUNT, PACE, HOURS, FILES_SHARE),
    rule,
    # An agent of 0.1.0 has the same probe, but not these figures. It lacks the host's too.
    needs=(metrics.HOST_CORES, metrics.PROCESSES, metrics.ZOMBIES, metrics.OPEN_FILES),
    blind=unmeasured_tasks,
    each_job=True,
)
