"""The outcome of one check."""

from typing import Literal, NamedTuple

# Only what keeps a kernel probe from running is `failed`.
Status = Literal["ok", "warning", "failed", "skipped"]


class Result(NamedTuple):
    name: str
    status: Status
    detail: str
    remedy: str = ""


def from_error(name: str, status: Status, error: object) -> Result:
    """Splits a UserError's "cause; remedy"."""
    cause, _, remedy = str(error).partition("; ")
    return Result(name, status, cause, remedy)


def switched_off(name: str, collector: str) -> Result:
    return Result(name, "skipped", f"switched off by --no-collector.{collector}")


def needs_probes(name: str) -> Result:
    return Result(name, "skipped", "needs the probes")
