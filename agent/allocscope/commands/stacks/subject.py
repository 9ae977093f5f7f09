"""What `explain` was asked about: a process, an allocation or a job."""

import re
import select
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from allocscope.collector import Collector
from allocscope.commands.layout import SHORT_ID, owner_name
from allocscope.errors import UserError
from allocscope.kernel.descriptors import pidfd_open
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.owners import IDENTITY
from allocscope.model.owner import Owner
from allocscope.model.sample import parse
from allocscope.model.text import printable
from allocscope.model.window import Window

_LONGEST_QUOTE = 40


class Subject(NamedTuple):
    description: str
    # Whether an allocation is meant, given what is known of it; None while its job is not known.
    covers: Callable[[str, Window], bool | None] = lambda alloc_id, names: True
    pid: int = 0
    owner_id: int = 0
    pidfd: int | None = None

    def has_ended(self) -> bool:
        return self.pidfd is not None and bool(select.select([self.pidfd], (), (), 0)[0])


def parse_target(text: str) -> int | str:
    """A PID, or else a job's name or the start of an id. No PID has as many digits as a short id."""
    text = text.strip()
    if re.fullmatch(rf"[0-9]{{1,{SHORT_ID - 1}}}", text):
        return int(text)
    if not text:
        raise UserError("the target is empty", "give a PID, a job's name or an allocation's id")
    return text


def current_names(collector: Collector) -> Window:
    return Window(parse(b"".join(collector.render()), time.monotonic()))


def find_process(pid: int, collector: Collector, names: Window) -> Subject:
    try:
        # `top -H` and `ps -L` show threads, whose ids look just like PIDs.
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        pid = int(status.partition("\nTgid:")[2].split()[0])
        pidfd = pidfd_open(pid)
        command = Path(f"/proc/{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except (FileNotFoundError, ProcessLookupError):
        raise UserError(
            f"no process has PID {pid}", "if it keeps restarting, give its allocation instead"
        ) from None
    identity = collector.loader.objects[0].map("identities").get(U32.pack(pidfd))
    owner_id = IDENTITY.unpack(identity)[0] if identity else 0
    owner = collector.registry.owner(owner_id) or Owner("host")
    if owner.alloc_id:
        name = owner_name(names.allocation(owner.alloc_id).job_name, owner.task, "")
        what = f"{owner.role} of {name}, allocation {owner.alloc_id[:SHORT_ID]}"
    else:
        what = "the Nomad agent" if owner.role == "agent" else command
    return Subject(f"PID {pid} ({what})", pid=pid, owner_id=owner_id, pidfd=pidfd)


def find_named(text: str, names: Window) -> Subject:
    """A job's whole name goes before the start of an id, since `db` can be either."""
    here = {(each.nomad_job, each.namespace): each.job_name for each in names.allocations.values()}
    # `top` leaves the default namespace out.
    jobs = [job for job, shown in here.items() if text in (shown, "@".join(job))]
    jobs = jobs or [job for job in here if job[0] == text]
    if len(jobs) > 1:
        listed = ", ".join(sorted(here[job] for job in jobs)[:3])
        raise UserError(
            printable(f"{len(jobs)} namespaces have that job"), printable(f"give one of {listed}")
        )
    if not jobs:
        return _find_allocation(text, names)

    def covers(alloc_id: str, names: Window) -> bool | None:
        found = names.allocation(alloc_id)
        return (found.nomad_job, found.namespace) == jobs[0] if found.nomad_job else None

    return Subject(f"job {here[jobs[0]]}", covers)


def _find_allocation(text: str, names: Window) -> Subject:
    def describe(alloc_id: str, length: int = SHORT_ID) -> str:
        job = names.allocation(alloc_id).job_name
        return alloc_id[:length] + (f" ({job})" if job else "")

    prefix = text.lower()
    known = {*names.allocations, *(owner.alloc_id for owner in names.pids)}
    matches = sorted(alloc_id for alloc_id in known if alloc_id.startswith(prefix))
    if not matches:
        raise UserError(
            f"no job or allocation on this host matches {text[:_LONGEST_QUOTE]!r}",
            "'allocscope top --by alloc' lists them",
        )
    if len(matches) > 1:
        listed = ", ".join(describe(alloc_id, max(SHORT_ID, len(prefix) + 3)) for alloc_id in matches[:3])
        raise UserError(
            printable(f"{len(matches)} allocations start with {prefix}, such as {listed}"),
            "give more of the id",
        )
    return Subject(f"allocation {describe(matches[0])}", lambda alloc_id, names: alloc_id == matches[0])
