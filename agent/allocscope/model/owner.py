"""Who is charged for a load."""

from typing import Literal, NamedTuple

Role = Literal["host", "agent", "executor", "task", "logmon", "docker_logger", "runtime", "consul"]
# Nomad's own processes, as opposed to the tasks that they run.
OVERHEAD_ROLES: tuple[Role, ...] = ("agent", "executor", "logmon", "docker_logger", "runtime")


class Owner(NamedTuple):
    role: Role
    alloc_id: str = ""
    task: str = ""
    process: str = ""


class Job(NamedTuple):
    """Where an allocation's counts are summed at the job level."""

    namespace: str
    nomad_job: str
    task_group: str
