"""The owner ids that the kernel mints, as bpf/owner.h lays them out."""

from typing import get_args

from allocscope.model.owner import Role

ROLES: tuple[Role, ...] = get_args(Role)
LOGGERS: tuple[Role, ...] = ("logmon", "docker_logger")
# What a process has while it counts under its command name.
HOST = 0
ROLE_BITS = 3
ROLE_MASK = (1 << ROLE_BITS) - 1
KERNEL_THREADS = 1 << ROLE_BITS
OTHER_HOST_PROCESSES = 2 << ROLE_BITS
FIRST_PYTHON_SERIAL = 1 << 28
_TASK = ROLES.index("task")


def role_of(owner_id: int) -> Role:
    return ROLES[owner_id & ROLE_MASK]


def make_id(serial: int, role: Role) -> int:
    return serial << ROLE_BITS | ROLES.index(role)


def task_of(executor_id: int) -> int:
    return executor_id & ~ROLE_MASK | _TASK


def executor_of(task_id: int) -> int:
    return make_id(task_id >> ROLE_BITS, "executor")
