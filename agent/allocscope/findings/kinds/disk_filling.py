"""disk-filling."""

from allocscope.findings.finding import Advice, Finding, Severity, who
from allocscope.findings.growth import growth, time_left
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer
from allocscope.findings.readings import by_device, percent, unknown_disks
from allocscope.findings.versions import forget_ended_allocations
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.model.units import number, size
from allocscope.model.window import Window, values

HOURS = Limit("hours", 1, "hour until the disk is full")
OVERRUN_HOURS = Limit("overrun-hours", 24, "hours instead, if the writer is past its `ephemeral_disk`")
FREE = Limit("free", 0.05, "of the disk's room or inodes left")

_CRITICAL_SECONDS = 600
# Their logs are rotated, so what they add is soon deleted again.
_ROTATED = ("logmon", "executor")
_OVERRUN = Advice(
    "The task has written more than its ephemeral_disk. Nomad uses that size only to place allocations, and"
    " does not enforce it.",
    "Make the task delete or rotate its files, or stop it. Set ephemeral_disk to what it really needs.",
)
_GROWING = Advice(
    "The culprits keep making files longer.",
    "Make them delete or rotate their files, or give them another disk.",
)
_UNEXPLAINED = Advice(
    "No process that was measured accounts for it.", "'du -x' on the disk shows which directory grows."
)


def _soonest(window: Window, room: Metric) -> tuple[float, str, float] | None:
    """The seconds left, the device and its pace."""
    pace = growth(window, lambda sample: {labels["device"]: -left for labels, left in values(sample, room)})
    left = by_device(window, room)
    return min(((left[device] / rate, device, rate) for device, rate in pace.items()), default=None)


def _overrunning(window: Window, appended: dict[Owner, float]) -> set[str]:
    written = window.now(metrics.DISK_APPENDED).without(role=_ROTATED).by("alloc_id")
    allowed = window.now(metrics.DISK_RESERVED).by("alloc_id")
    writers = {owner.alloc_id for owner in appended} & allowed.keys()
    return {alloc_id for alloc_id in writers if written.get(alloc_id, 0) > allowed[alloc_id]}


def rule(inquiry: Inquiry) -> Finding | None:
    return _growing(inquiry) or _losing_inodes(inquiry) or _full(inquiry)


def _severity(seconds: float) -> Severity:
    return "critical" if seconds <= _CRITICAL_SECONDS else "warning"


def _growing(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    soonest = _soonest(window, metrics.DISK_AVAILABLE)
    if not soonest or soonest[0] > 3600 * max(inquiry.limit(HOURS), inquiry.limit(OVERRUN_HOURS)):
        return None
    seconds, device, pace = soonest
    appended = window.rate(metrics.DISK_APPENDED).at_least(pace / 1000)
    writers = inquiry.reaching(appended.without(role=_ROTATED).by_owner(), pace / 10)
    writers = writers or inquiry.reaching(appended.by_owner(), pace / 10)
    overrunning = _overrunning(window, writers)
    limit = 3600 * inquiry.limit(OVERRUN_HOURS if overrunning else HOURS)
    if seconds > limit:
        return None
    so_far = window.now(metrics.DISK_APPENDED).by_owner()
    allowed = window.now(metrics.DISK_RESERVED).by("alloc_id")
    reserved = {owner: allowed[owner.alloc_id] for owner in writers if owner.alloc_id in overrunning}

    def describe(of: Summer[Owner]) -> str:
        overrun = (
            f", {size(of(so_far))} for an ephemeral_disk of {size(of(reserved))}" if of(reserved) else ""
        )
        return f"{size(of(writers))}/s{overrun}"

    culprits = inquiry.rank(writers, describe, pace)
    return Finding(
        _severity(seconds),
        "ephemeral-disk" if overrunning else "growing",
        limit / max(seconds, 1),
        f"{who(culprits, 'something')} is filling the disk.",
        f"{device} loses {size(pace)} a second, and has {size(seconds * pace)} left."
        + time_left(seconds, "it is full"),
        [_OVERRUN if overrunning else _GROWING if writers else _UNEXPLAINED],
        culprits,
        seconds_left=seconds,
    )


def _losing_inodes(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    soonest = _soonest(window, metrics.DISK_AVAILABLE_INODES)
    if not soonest or soonest[0] > 3600 * inquiry.limit(HOURS):
        return None
    seconds, device, pace = soonest
    # A new file with anything in it takes at least a page.
    written = inquiry.reaching(
        window.rate(metrics.DISK_WRITTEN).without(role=_ROTATED).by_owner(), 1024 * pace
    )
    suspects = inquiry.rank(written, lambda of: f"writes {size(of(written))}/s")
    return Finding(
        _severity(seconds),
        "inodes",
        3600 * inquiry.limit(HOURS) / max(seconds, 1),
        "The disk is running out of inodes" + f", possibly by {who(suspects)}" * bool(suspects) + ".",
        f"{device} gains {number(pace)} files a second.{time_left(seconds, 'no file can be made')}",
        [
            Advice(
                "Something keeps making files and does not delete them.",
                "'du -x --inodes' shows where they are.",
            )
        ],
        [],
        suspects=suspects,
        seconds_left=seconds,
    )


def _full(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    shares = [
        (free / whole, device, what)
        for what, total, left in (
            ("room", metrics.DISK_SIZE, metrics.DISK_AVAILABLE),
            ("inodes", metrics.DISK_INODES, metrics.DISK_AVAILABLE_INODES),
        )
        for device, free in by_device(window, left).items()
        if (whole := by_device(window, total).get(device))
    ]
    share, device, what = min(shares, default=(1, "", ""))
    if not device or share > inquiry.limit(FREE):
        return None
    appended = window.now(metrics.DISK_APPENDED).without(role=_ROTATED).by_owner()
    appended = inquiry.reaching(appended, by_device(window, metrics.DISK_SIZE).get(device, 0) / 20)
    suspects = inquiry.rank(appended, lambda of: f"has written {size(of(appended))}")
    return Finding(
        "critical" if share <= inquiry.limit(FREE) / 5 else "warning",
        "full",
        inquiry.limit(FREE) / max(share, 0.001),
        "Nomad's disk is nearly full" + f", possibly by {who(suspects)}" * bool(suspects) + ".",
        f"{device} has {percent(share)} of its {what} left.",
        [
            Advice(
                "Tasks cannot start or log on a full disk, and the agent cannot save its state.",
                f"'du -x' shows what takes the room. {forget_ended_allocations(window)}",
            )
        ],
        [],
        suspects=suspects,
    )


KIND = Kind(
    "disk-filling",
    "The disk is filling up",
    {
        "ephemeral-disk": "A task writes past its ephemeral_disk.",
        "growing": "Something else keeps writing.",
        "inodes": "Files are made so fast that the inodes run out.",
        "full": "The disk is nearly full already.",
    },
    (HOURS, OVERRUN_HOURS, FREE),
    rule,
    needs=(metrics.DISK_AVAILABLE,),
    wants=(metrics.DISK_APPENDED,),
    blind=unknown_disks,
    follows=("log-flood",),
)
