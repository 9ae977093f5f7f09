"""statedb-syncs."""

from allocscope.exporter import metrics
from allocscope.views import thresholds
from allocscope.views.findings.finding import (
    Advice,
    Finding,
    History,
    for_version,
    ranked,
    severity_of,
    times_over,
)
from allocscope.views.units import count, number, size
from allocscope.views.window import Window, values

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
    started = window.increase(metrics.TASK_STARTS).by("alloc_id")
    arrivals = len(started.keys() - values(window.first, metrics.ALLOC_INFO).by("alloc_id").keys())
    routine = min(arrivals, thresholds.ROUTINE_ALLOCATIONS) * thresholds.STATEDB_SYNCS_PER_ALLOCATION
    excess = max(
        times_over(window, syncs - routine, thresholds.STATEDB_SYNCS_PER_SECOND),
        waited / window.seconds / thresholds.STATEDB_SYNC_TIME_SHARE if syncs >= thresholds.REPEATS else 0,
    )
    if excess < 1:
        return None

    commits = window.increase(metrics.STATEDB_COMMITS)
    written = window.increase(metrics.STATEDB_WRITTEN).total()
    empty = commits.where(kind="empty").total()
    evidence = [
        f"{count(commits.total(), 'commit')} wrote {size(written)}"
        + f"; {number(empty)} of them changed nothing" * bool(empty),
        f"A sync takes {number(1000 * waited / syncs)} ms, {waited / window.seconds:.1%} of the time in all",
    ]
    carried = window.now(metrics.ALLOCATIONS).by("state")
    if carried:
        states = ", ".join(f"{number(allocations)} {state}" for state, allocations in carried.items())
        evidence.append(f"Allocations that the client carries: {states}")

    rewrites = window.increase(metrics.STATEDB_REWRITES)
    changes = rewrites.where(cause="task").by_owner()
    saves = rewrites.without(cause="task").by_owner()
    advice = [_CHANGES] if changes else []
    snapshots_matter = not changes or sum(carried.values()) >= _MANY_ALLOCATIONS
    if snapshots_matter:
        advice += for_version(window, _HISTORY, _ANY_VERSION)
    if waited / syncs >= _SLOW_SYNC_SECONDS:
        advice.append(_SLOW_DISK)

    # A snapshot rewrites all allocations alike, so only the ended ones, which need not be there, are named.
    running = {owner.alloc_id for owner in window.pids}
    ended = {owner: n for owner, n in saves.items() if owner.alloc_id not in running and owner not in changes}
    syncers = window.increase(metrics.FSYNCS).where(file="state.db").by_owner()
    return Finding(
        severity_of(excess),
        excess,
        f"The Nomad agent syncs state.db {number(syncs / window.seconds)} times a second.",
        evidence,
        advice,
        [
            *ranked(window, syncers, lambda owner: count(syncers[owner], "sync")),
            # The agent sees one change for each look at the file, so there may have been more.
            *ranked(window, changes, lambda owner: f"{number(changes[owner])}+ task state changes"),
            *ranked(
                window,
                ended if snapshots_matter else {},
                lambda owner: f"ended, {count(ended[owner], 'save')}",
            ),
        ],
    )
