"""The outcome of one check."""

from typing import Literal, NamedTuple

from allocscope.errors import UserError

# Only what keeps a kernel probe from running is `failed`.
Status = Literal["ok", "warning", "failed", "skipped"]


class Result(NamedTuple):
    name: str
    status: Status
    detail: str
    remedy: str = ""


def from_error(name: str, status: Status, error: UserError) -> Result:
    return Result(name, status, error.cause, error.remedy)


def switched_off(name: str, collector: str) -> Result:
    return Result(name, "skipped", f"switched off by --no-collector.{collector}")


def needs_probes(name: str) -> Result:
    return Result(name, "skipped", "needs the probes")
