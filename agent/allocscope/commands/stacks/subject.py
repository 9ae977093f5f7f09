"""What `explain` was asked about: a process or an allocation."""

import re
import select
from pathlib import Path
from typing import NamedTuple

from allocscope.collector import Collector
from allocscope.commands.layout import SHORT_ID, owner_name
from allocscope.errors import UserError
from allocscope.kernel.descriptors import pidfd_open
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.owners import IDENTITY
from allocscope.model.owner import Owner
from allocscope.model.text import printable
from allocscope.model.window import Window


class Subject(NamedTuple):
    description: str
    alloc_id: str = ""
    pid: int = 0
    owner_id: int = 0
    pidfd: int | None = None

    def has_ended(self) -> bool:
        return self.pidfd is not None and bool(select.select([self.pidfd], (), (), 0)[0])


def parse_target(text: str) -> int | str:
    """A PID, or the start of an allocation's id. No PID has as many digits as a short id."""
    text = text.strip().lower()
    if re.fullmatch(rf"[0-9]{{1,{SHORT_ID - 1}}}", text):
        return int(text)
    if re.fullmatch(r"[0-9a-f][0-9a-f-]{0,35}", text):
        return text
    raise UserError(f"{text[:40]!r} is neither a PID nor an allocation's id", "'allocscope top' shows both")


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


def find_allocation(prefix: str, names: Window) -> Subject:
    def describe(alloc_id: str, length: int = SHORT_ID) -> str:
        job = names.allocation(alloc_id).job_name
        return alloc_id[:length] + (f" ({job})" if job else "")

    known = {*names.allocations, *(owner.alloc_id for owner in names.pids)}
    matches = sorted(alloc_id for alloc_id in known if alloc_id.startswith(prefix))
    if not matches:
        raise UserError(
            f"no allocation on this host starts with {prefix}", "'allocscope top --by alloc' lists them"
        )
    if len(matches) > 1:
        listed = ", ".join(describe(alloc_id, max(SHORT_ID, len(prefix) + 3)) for alloc_id in matches[:3])
        raise UserError(
            printable(f"{len(matches)} allocations start with {prefix}, such as {listed}"),
            "give more of the id",
        )
    return Subject(f"allocation {describe(matches[0])}", alloc_id=matches[0])
