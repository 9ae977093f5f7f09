"""What /proc tells about a running Nomad agent, with no token."""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

PRIVILEGES = "run as root, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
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


def runs_in_dev_mode(pid: int) -> bool:
    """Such an agent is a client without a state.db."""
    try:
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return False
    return any(re.fullmatch(rb"--?dev(-connect|-consul|-vault)?(=(1|[tT].*))?", each) for each in arguments)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
