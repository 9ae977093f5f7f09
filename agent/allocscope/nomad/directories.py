"""Where the Nomad clients of this host keep their state and their allocations."""

import os
from collections.abc import Iterable, Iterator

from allocscope.nomad import paths
from allocscope.nomad.agents import find_state_db
from allocscope.nomad.processes import ProcFs


def find_directories(agent_pids: Iterable[int], logmon_pids: Iterable[int]) -> Iterator[tuple[str, str]]:
    """`state` or `alloc`, with a path that leads there from this process. It may not exist."""
    procfs = ProcFs()
    for pid in agent_pids:
        if state := find_state_db(pid):
            yield "state", _lasting(procfs, pid, state.directory)
            yield "alloc", _lasting(procfs, pid, f"{os.path.dirname(state.directory)}/alloc")
    # Their logs show an alloc_dir that is somewhere else.
    for pid in logmon_pids:
        if log := next(filter(None, map(paths.parse_log, procfs.open_files(pid))), None):
            yield "alloc", _lasting(procfs, pid, log.alloc_dir)


def _lasting(procfs: ProcFs, pid: int, directory: str) -> str:
    """By way of PID 1 where it sees the same, as a full disk may well end the agent."""
    theirs, inits = (procfs.stat(each, f"root{directory}") for each in (pid, 1))
    return procfs.path(1 if theirs and inits and os.path.samestat(theirs, inits) else pid, directory)
