"""statedb-syncs."""

from collections.abc import Iterator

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
from allocscope.model.units import count, number, size
from allocscope.model.window import Window, values

_FORGET = (
    "'nomad system gc' drops ended allocations now; lower job_gc_threshold and batch_eval_gc_threshold on the"
    " servers to keep fewer."
)
_SNAPSHOT = (
    "Every 60 s {nomad} saves each allocation that the servers still list for the node, ended ones too"
)
_HISTORY: History = (
    (
        (0,),
        f"{_SNAPSHOT}, in a commit of its own.",
        f"Upgrade to Nomad 1.0 or later, which batches them. {_FORGET}",
    ),
    ((1, 0, 0), f"{_SNAPSHOT}, in commits that each gather 10 ms of them.", _FORGET),
)
_ANY_VERSION = Advice(f"{_SNAPSHOT.format(nomad='Nomad')}.", _FORGET)
_CHANGES = Advice(
    "Nomad commits each change of a task's state on its own, with two syncs, so tasks that keep starting"
    " and ending keep the disk busy.",
    "Fix a task that restarts, or raise the delay in its restart block. Fold very short batch jobs into"
    " longer ones.",
)
_SLOW_DISK = Advice(
    "The disk is slow to sync, and every state change waits its turn.",
    "Move client.state_dir to a disk that tasks do not write to.",
)
_SLOW_SYNC_SECONDS = 0.02
# From here on, a snapshot is a load in itself.
_MANY_ALLOCATIONS = 50


def statedb_syncs(window: Window) -> Finding | None:
    syncs = window.increase(metrics.FSYNCS, node=True).where(file="state.db").total()
    waited = window.increase(metrics.FSYNC_SECONDS, node=True).where(file="state.db").total()
    if not syncs:
        return None
    excess = max(
        times_over(window, syncs - _routine_syncs(window), thresholds.STATEDB_SYNCS_PER_SECOND),
        waited / window.seconds / thresholds.STATEDB_SYNC_TIME_SHARE if syncs >= thresholds.REPEATS else 0,
    )
    carried = window.now(metrics.ALLOCATIONS).by("state")
    rewrites = window.increase(metrics.STATEDB_REWRITES)
    changes = rewrites.where(cause="task").by_owner()
    # A snapshot rewrites all allocations alike, so only the ended ones, which need not be there, are named.
    running = {owner.alloc_id for owner in window.pids}
    ended = {
        owner: saves
        for owner, saves in rewrites.without(cause="task").by_owner().items()
        if owner.alloc_id not in running and owner not in changes
    }
    if excess >= 1:
        summary = f"The Nomad agent syncs state.db {number(syncs / window.seconds)} times a second."
    elif ended and carried.get("terminal", 0) >= thresholds.ENDED_ALLOCATIONS:
        summary = f"Nomad's snapshot rewrote {count(len(ended), 'ended allocation')} in state.db."
        changes = {}
    else:
        return None

    advice = [_CHANGES] if changes else []
    if not changes or sum(carried.values()) >= _MANY_ALLOCATIONS:
        advice += for_version(window, _HISTORY, _ANY_VERSION)
    else:
        ended = {}
    if waited / syncs >= _SLOW_SYNC_SECONDS:
        advice.append(_SLOW_DISK)
    syncers = window.increase(metrics.FSYNCS).where(file="state.db").by_owner()
    return Finding(
        severity_of(excess) if excess >= 1 else "info",
        excess,
        summary,
        list(_evidence(window, syncs, waited, carried)),
        advice,
        [
            *ranked(window, syncers, lambda owner: count(syncers[owner], "sync")),
            # allocscope sees one change for each look at the file, so there may have been more.
            *ranked(window, changes, lambda owner: f"{number(changes[owner])}+ task state changes"),
            *ranked(window, ended, lambda owner: f"ended, {count(ended[owner], 'save')}"),
        ],
    )


def _routine_syncs(window: Window) -> int:
    started = window.increase(metrics.TASK_STARTS).by("alloc_id")
    arrivals = len(started.keys() - values(window.first, metrics.ALLOC_INFO).by("alloc_id").keys())
    return min(arrivals, thresholds.ROUTINE_ALLOCATIONS) * thresholds.STATEDB_SYNCS_PER_ALLOCATION


def _evidence(window: Window, syncs: float, waited: float, carried: dict[str, float]) -> Iterator[str]:
    commits = window.increase(metrics.STATEDB_COMMITS)
    written = size(window.increase(metrics.STATEDB_WRITTEN).total())
    empty = commits.where(kind="empty").total()
    yield f"{count(commits.total(), 'commit')} wrote {written}" + f"; {number(empty)} changed nothing" * bool(
        empty
    )
    yield f"A sync takes {number(1000 * waited / syncs)} ms, {waited / window.seconds:.1%} of the time in all"
    if carried:
        states = ", ".join(f"{number(allocations)} {state}" for state, allocations in carried.items())
        yield f"Allocations that the client carries: {states}"
