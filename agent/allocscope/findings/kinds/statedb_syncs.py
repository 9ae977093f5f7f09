"""statedb-syncs."""

from collections.abc import Iterator

from allocscope.findings.events import agent_events
from allocscope.findings.finding import Advice, Finding, Party, severity_of, who
from allocscope.findings.kind import REPEATS, WINDOW_SECONDS, Bearer, Inquiry, Kind, Limit, Summer
from allocscope.findings.kinds.restart_loop import looping_tasks
from allocscope.findings.readings import AGENT, ended_by_job, percent
from allocscope.findings.versions import client_has, forget_ended_allocations
from allocscope.model import metrics
from allocscope.model.owner import Job, Owner
from allocscope.model.units import count, number, size
from allocscope.model.window import Window

# A commit is two syncs. A settled client commits a few times a minute; a new allocation, 12 to 20 times.
RATE = Limit("rate", 2, "syncs a second, beyond the routine ones")
# Every other state change queues behind them.
TIME = Limit("time", 0.2, "of the time that the agent waits for those syncs")
ROUTINE_BATCH = Limit("routine-batch", 20, "batch allocations a minute whose syncs count as routine")
# By default a client keeps at most 50.
ENDED = Limit("ended", 100, "ended allocations that are rewritten in each snapshot, which is `info`")

_SYNCS_OF_A_CHANGE = 60
_COMMITS_OF_A_START = 5
_SNAPSHOT_SECONDS = 60
_SLOW_SYNC_SECONDS = 0.02
_RESTARTS = Advice(
    "Nomad commits each change of a task's state on its own, with two syncs, and this task keeps restarting.",
    "Fix the task, or raise the delay in its restart block.",
)
_BRIEF = Advice(
    "Nomad commits each change of a task's state on its own, with two syncs, so many short allocations keep"
    " the disk busy.",
    "Fold very short batch jobs into longer ones.",
)
_SLOW_DISK = Advice(
    "The disk is slow to sync, and every state change waits its turn.",
    "Move client.state_dir to a disk that tasks do not write to.",
)
_UNEXPLAINED = Advice(
    "No change of a task accounts for the commits. They are possibly for the results of Nomad's own checks.",
    "'sudo allocscope explain' with the agent's PID shows which code commits.",
)


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    syncs = window.increase(metrics.FSYNCS, node=True).where(file="state.db").total()
    if not syncs:
        return None
    waited = window.increase(metrics.FSYNC_SECONDS, node=True).where(file="state.db").total()
    slowness = waited / window.seconds / inquiry.limit(TIME) if syncs >= REPEATS else 0
    many_ended = window.now(metrics.ALLOCATIONS).by("state").get("terminal", 0) >= inquiry.limit(ENDED)
    if max(inquiry.times_over(syncs, RATE), slowness) < 1 and not many_ended:
        return None

    changes, routine = _changes(inquiry)
    frequency = inquiry.times_over(max(syncs - routine, min(syncs, 2 * sum(changes.values()))), RATE)
    if not changes:
        # A short window can hold a snapshot, or the last commits of what came before it.
        frequency *= min(1, window.seconds / _SNAPSHOT_SECONDS)
    if waited / syncs < _SLOW_SYNC_SECONDS:
        # Many quick syncs in a deployment are no slow disk.
        slowness *= max(0, syncs - routine) / syncs
    excess = max(frequency, slowness)
    rewritten = window.increase(metrics.STATEDB_REWRITES, node=True).without(cause="task").total()
    if excess < 1 and not (many_ended and rewritten >= inquiry.limit(ENDED)):
        return None

    ended = ended_by_job(window)
    # From Nomad 1.0 a snapshot is batched, so ended allocations explain only commits that nothing else does.
    left = max(0, syncs - routine) / 2 - sum(changes.values())
    snapshots = max(1, round(window.seconds / _SNAPSHOT_SECONDS))
    each = min(snapshots, left / (sum(ended.values()) or 1)) if excess >= 1 else 1
    if excess < 1:
        changes = {}
    elif client_has(window, (1, 0, 0)) and (changes or sum(ended.values()) < inquiry.limit(ENDED)):
        each = 0
    loads: dict[Bearer, float] = {job: allocations * each for job, allocations in ended.items() if each > 0}
    saved = sum(loads.values())
    loads.update(changes.items())
    culprits = _culprits(inquiry, inquiry.reaching(loads, sum(loads.values()) / 20), ended, syncs)

    looping = {task.alloc_id for task in looping_tasks(window)}
    restarted = sum(commits for owner, commits in changes.items() if owner.alloc_id in looping)
    explanations = [
        (restarted, _RESTARTS),
        (sum(changes.values()) - restarted, _BRIEF),
        (saved, _snapshot(window)),
    ]
    explanations.sort(key=lambda item: -item[0])
    advice = [advice for commits, advice in explanations if commits > sum(loads.values()) / 5]
    suspects = []
    if slowness >= 1 and (frequency < 1 or waited / syncs >= _SLOW_SYNC_SECONDS):
        advice = [_SLOW_DISK, *advice] if frequency >= 1 else [_SLOW_DISK]
        written = window.rate(metrics.DISK_WRITTEN).without(role="agent").at_least(2**20).by_owner()
        suspects = inquiry.rank(written, lambda of: f"writes {size(of(written))}/s")
    if excess < 1:
        headline = f"Nomad keeps saving the ended allocations of {who(culprits)}."
    elif frequency < 1:
        headline = "The Nomad agent waits for its disk."
    elif loads:
        headline = f"{who(culprits)} makes Nomad sync state.db again and again."
    else:
        headline = "The Nomad agent keeps its disk busy."
    return Finding(
        severity_of(excess) if excess >= 1 else "info",
        "ended" if excess < 1 else "rate" if frequency >= 1 else "time",
        max(excess, 1),
        headline,
        f"The Nomad agent syncs state.db {number(syncs / window.seconds)} times a second.",
        advice or [_UNEXPLAINED],
        culprits,
        list(_evidence(window, syncs, waited)),
        suspects,
    )


def _changes(inquiry: Inquiry) -> tuple[dict[Owner, float], float]:
    """The least commits of each allocation whose changes are not routine, and the syncs of those that are."""
    window = inquiry.window
    # allocscope sees one change for each look at the file, so a task's starts can show more.
    commits = window.increase(metrics.STATEDB_REWRITES).where(cause="task").by("alloc_id")
    for alloc_id, starts in window.increase(metrics.TASK_STARTS).by("alloc_id").items():
        commits[alloc_id] = max(commits.get(alloc_id, 0), starts * _COMMITS_OF_A_START)
    looping = {task.alloc_id for task in looping_tasks(window)}
    batch = {each for each in commits.keys() - looping if "batch" in window.allocation(each).job_type}
    usual_batch = inquiry.limit(ROUTINE_BATCH) * max(window.seconds, WINDOW_SECONDS) / 60
    odd = looping | (batch if len(batch) > usual_batch else set())
    routine = len(commits.keys() - odd)
    # An agent that starts saves all that it finds. One that collects an allocation deletes it.
    if agent_events(window):
        routine += len(window.allocations) + 1
    collected = window.allocations.keys() - window.now(metrics.ALLOC_INFO).by("alloc_id").keys()
    changes = {Owner("agent", alloc_id): n for alloc_id, n in commits.items() if alloc_id in odd}
    return changes, routine * _SYNCS_OF_A_CHANGE + len(collected) * _SYNCS_OF_A_CHANGE / 6


def _culprits(
    inquiry: Inquiry, loads: dict[Bearer, float], ended: dict[Job, float], syncs: float
) -> list[Party]:
    if not loads:
        return inquiry.rank({AGENT: syncs}, lambda of: count(syncs, "sync"))
    allocations: dict[Bearer, float] = dict(ended.items())
    changes: dict[Bearer, float] = {each: n for each, n in loads.items() if isinstance(each, Owner)}

    def describe(of: Summer[Bearer]) -> str:
        parts = (
            f"{number(of(changes))}+ task state changes" if of(changes) else "",
            count(of(allocations), "ended allocation") if of(allocations) else "",
        )
        return ", ".join(filter(None, parts))

    return inquiry.rank(loads, describe, role="agent")


def _snapshot(window: Window) -> Advice:
    cause = "Every 60 s Nomad saves each allocation that the servers still list for the node, ended ones too"
    if window.nomad_versions and not client_has(window, (1, 0, 0)):
        return Advice(
            f"{cause}, and before 1.0 each in a commit of its own.",
            f"{forget_ended_allocations(window)} Nomad 1.0 and later batch these commits.",
        )
    return Advice(f"{cause}.", forget_ended_allocations(window))


def _evidence(window: Window, syncs: float, waited: float) -> Iterator[str]:
    if commits := window.increase(metrics.STATEDB_COMMITS).total():
        written = window.increase(metrics.STATEDB_WRITTEN).total()
        yield count(commits, "commit") + (f" wrote {size(written)}" if written else "")
    if not window.unknown(metrics.FSYNC_SECONDS):
        yield (
            f"A sync takes {number(1000 * waited / syncs)} ms, {percent(waited / window.seconds)} of the time"
        )
    if carried := window.now(metrics.ALLOCATIONS).by("state"):
        states = ", ".join(f"{number(allocations)} {state}" for state, allocations in carried.items())
        yield f"Allocations that the client carries: {states}"


KIND = Kind(
    "statedb-syncs",
    "Nomad keeps syncing state.db",
    {
        "rate": "There are too many syncs.",
        "time": "The syncs are few, but slow.",
        "ended": "Each snapshot rewrites many ended allocations.",
    },
    (RATE, TIME, ROUTINE_BATCH, ENDED),
    rule,
    needs=(metrics.FSYNCS,),
    wants=(metrics.FSYNC_SECONDS,),
    follows=("restart-loop", "disk-io"),
)
