"""What /proc tells about a running Nomad agent, with no token."""

import os
import re
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from allocscope.nomad.processes import ProcFs
from allocscope.nomad.version import nomad_version, release

# An old agent may be from before state.db, and an old server may be a client too.
Kind = Literal["dev", "old client", "old server", "other"]
PRIVILEGES = "run as root, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
_FIRST_WITH_STATE_DB = (0, 6)
_NODE_ID = re.compile(r"[0-9a-f-]{36}")


class StateFile(NamedTuple):
    """A client's state.db. It is reached through /proc, where no mount namespace of ours can hide it."""

    pid: int
    link: str
    # As the agent sees it.
    directory: str
    identity: tuple[int, int]

    def is_held(self) -> bool:
        """Whether the agent still has it open."""
        try:
            return _identity(os.stat(self.link)) == self.identity
        except OSError:
            return False

    def open(self) -> int:
        """A read-only descriptor of our own, which shares no lock with the agent's."""
        # The agent may have reused the number, and merely opening a FIFO or a device has effects.
        handle = os.open(self.link, os.O_PATH)
        try:
            if _identity(os.fstat(handle)) != self.identity:
                raise FileNotFoundError(self.link)
            return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
        finally:
            os.close(handle)

    def node_id(self) -> str:
        """Empty until the client has written it."""
        try:
            fd = os.open(f"/proc/{self.pid}/root{self.directory}/client-id", os.O_RDONLY | os.O_NONBLOCK)
            with open(fd, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(100).strip().lower()
        except OSError:
            return ""
        return text if _NODE_ID.fullmatch(text) else ""


def find_state_db(pid: int) -> StateFile | None:
    """The state.db on which this agent holds the lock. Raises PermissionError if its files are hidden."""
    try:
        numbers = sorted(map(int, os.listdir(f"/proc/{pid}/fd")))
    except (FileNotFoundError, ProcessLookupError):
        return None
    for number in numbers:
        link = f"/proc/{pid}/fd/{number}"
        try:
            directory, _, name = os.readlink(link).removesuffix(" (deleted)").rpartition("/")
            if name == "state.db" and b"FLOCK" in Path(f"/proc/{pid}/fdinfo/{number}").read_bytes():
                status = os.stat(link)
                if stat.S_ISREG(status.st_mode):
                    return StateFile(pid, link, directory, _identity(status))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return None


def kind_without_state_db(pid: int) -> Kind:
    """What an agent that holds no state.db is."""
    try:
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return "other"

    def has_flag(name: bytes) -> bool:
        return any(re.fullmatch(rb"--?%b(=(1|[tT].*))?" % name, each) for each in arguments)

    if has_flag(rb"dev(-connect|-consul|-vault)?"):
        return "dev"
    # The oldest binaries, like stripped ones, do not tell their version.
    if not any(arguments) or release(nomad_version(f"/proc/{pid}/exe")) >= _FIRST_WITH_STATE_DB:
        return "other"
    is_server = has_flag(b"server") or ProcFs().directory_of_open_file(pid, "/raft.db") is not None
    return "old server" if is_server else "old client"


def clients_without_state_db(kinds: Mapping[int, Kind], *, tasks_lack_a_client: bool) -> set[int]:
    """Which of these agents are clients."""
    clients = {pid for pid, kind in kinds.items() if kind in ("dev", "old client")}
    return clients or {pid for pid, kind in kinds.items() if kind == "old server" and tasks_lack_a_client}


def start_time(pid: int) -> float | None:
    """In Unix seconds; None if the process has gone."""
    try:
        ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, IndexError):
        return None
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
