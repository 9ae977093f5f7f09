"""disk-io."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer
from allocscope.findings.readings import by_device, percent, unknown_disks
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import number, size

BUSY = Limit("busy", 0.7, "of the time that the disk is busy")
SYNCING = Limit("syncing", 0.5, "of the time that one process outside Nomad's agent waits for its syncs")

# From this share of the time spent waiting for the disk, a bystander is a victim.
_SUFFERS = 0.05
# For telling who keeps the disk busy, a sync costs about as much as this many bytes.
_SYNC_BYTES = 256 * 2**10
_APART = (
    "Nomad cannot limit a task's disk use, so give it a host volume on a disk of its own, or another node."
)
_ADVICE = {
    "syncs": Advice(
        "The culprit keeps syncing, and each sync has to wait for the disk.",
        f"Make it sync less often, by gathering its writes. {_APART}",
    ),
    "writes": Advice(
        "The culprit writes about as much as the disk can take.", f"Make it write less. {_APART}"
    ),
    "reads": Advice(
        "The culprit reads about as much as the disk can give.",
        f"If it reads the same files again and again, more memory lets it keep them cached. {_APART}",
    ),
}


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    device, busy = max(
        by_device(window, metrics.DISK_BUSY).items(), key=lambda item: item[1], default=("", 0)
    )
    waiting = window.rate(metrics.FSYNC_SECONDS).at_least(_SUFFERS).by_owner()
    syncers = {owner: share for owner, share in waiting.items() if owner.role != "agent"}
    syncing = max(syncers.values(), default=0)
    excess = max(busy / inquiry.limit(BUSY), syncing / inquiry.limit(SYNCING))
    if excess < 1:
        return None

    read, written, syncs = (
        window.rate(each).by_owner() for each in (metrics.DISK_READ, metrics.DISK_WRITTEN, metrics.FSYNCS)
    )
    by_cause = {
        "reads": read,
        "writes": written,
        "syncs": {owner: n * _SYNC_BYTES for owner, n in syncs.items()},
    }
    loads = {
        owner: sum(each.get(owner, 0) for each in by_cause.values()) for owner in {*read, *written, *syncs}
    }
    whole = sum(loads.values())
    heavy = inquiry.reaching(
        {owner: load for owner, load in loads.items() if load >= whole / 1000}, whole / 10
    )

    def describe(of: Summer[Owner]) -> str:
        parts = (
            f"writes {size(of(written))}/s" if of(written) >= of(loads) / 100 else "",
            f"reads {size(of(read))}/s" if of(read) >= of(loads) / 100 else "",
            f"{number(of(syncs))} syncs/s" if of(syncs) >= 1 else "",
        )
        return ", ".join(filter(None, parts))

    culprits = inquiry.rank(heavy, describe, whole)
    stalled = window.rate(metrics.PRESSURE).at_least(_SUFFERS).where(resource="io", extent="some").by_owner()
    stalled = {owner: share for owner, share in (waiting | stalled).items() if owner not in heavy}
    each = dict.fromkeys(stalled, 1.0)
    victims = inquiry.rank(
        stalled, lambda of: f"waits for a disk {percent(min(1, of(stalled) / of(each)))} of the time"
    )
    cause = max(by_cause, key=lambda cause: sum(by_cause[cause].get(owner, 0) for owner in heavy))
    headline = f"{who(culprits)} keeps the disk busy"
    if busy < inquiry.limit(BUSY):
        cause = "syncs"
        slowest = inquiry.rank({max(syncers, key=syncers.__getitem__): 1.0}, lambda of: "")
        headline = f"{who(slowest)} spends much of its time waiting for syncs"
    queue = by_device(window, metrics.DISK_QUEUED).get(device, 0)
    evidence = [
        f"{device} is busy {percent(min(busy, 1))} of the time, with {number(queue)} requests in flight"
    ]
    return Finding(
        "warning",
        cause,
        excess,
        headline
        + (f", and {who(victims)} waits for it." if victims and busy >= inquiry.limit(BUSY) else "."),
        f"{size(sum(written.values()))}/s is written and {size(sum(read.values()))}/s read, with"
        f" {number(sum(syncs.values()))} syncs a second.",
        [_ADVICE[cause]],
        culprits,
        evidence * bool(device)
        + [f"One process is in syncs {percent(min(syncing, 1))} of the time"] * bool(syncing),
        victims=victims,
    )


KIND = Kind(
    "disk-io",
    "The disk is saturated",
    {
        "syncs": "Most of the load is syncs.",
        "writes": "Most of it is writes.",
        "reads": "Most of it is reads.",
    },
    (BUSY, SYNCING),
    rule,
    needs=(metrics.DISK_WRITTEN, metrics.DISK_BUSY),
    blind=unknown_disks,
    follows=("memory-thrashing", "log-flood", "disk-filling"),
)
