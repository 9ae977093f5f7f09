"""The operator's limits and silences. They are served as series, so that every window carries its own."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from allocscope.errors import UserError
from allocscope.findings.kind import Inquiry, Kind
from allocscope.findings.kinds import KINDS
from allocscope.model import metrics
from allocscope.model.window import Window

_EVERY_JOB = ("", "")


class Tuning(NamedTuple):
    # By kind and limit.
    limits: Mapping[tuple[str, str], float]
    # Kind, namespace and job. The last two are empty where a kind is silenced altogether.
    silences: frozenset[tuple[str, ...]]

    @classmethod
    def from_flags(cls, limits: Iterable[str], silences: Iterable[str]) -> "Tuning":
        return cls(dict(map(_limit, limits)), frozenset(map(_silence, silences)))

    @classmethod
    def of(cls, window: Window) -> "Tuning":
        limits = {
            (labels["kind"], labels["limit"]): value
            for labels, _ in window.now(metrics.FINDING_LIMIT_INFO)
            if (value := _positive(labels["value"]))
        }
        names = metrics.FINDING_SILENCE_INFO.labels
        silences = window.now(metrics.FINDING_SILENCE_INFO)
        return cls(limits, frozenset(tuple(labels[name] for name in names) for labels, _ in silences))

    def is_off(self, kind: Kind) -> bool:
        return (kind.name, *_EVERY_JOB) in self.silences

    def inquiry(self, window: Window, kind: Kind) -> Inquiry:
        limits = {name: value for (of, name), value in self.limits.items() if of == kind.name}
        return Inquiry(window, limits, {(space, job) for of, space, job in self.silences if of == kind.name})


def _kind(name: str, flag: str) -> Kind:
    if name.lower() not in KINDS:
        raise UserError(f"{flag} names the kind {name!r}", f"give one of {', '.join(sorted(KINDS))}")
    return KINDS[name.lower()]


def _limit(text: str) -> tuple[tuple[str, str], float]:
    path, _, number = text.partition("=")
    kind_name, _, name = path.lower().partition(".")
    kind = _kind(kind_name, "--finding.limit")
    defaults = {limit.name: limit.default for limit in kind.limits}
    if name not in defaults:
        remedy = f"write {kind.name}.LIMIT=NUMBER with one of {', '.join(defaults)}"
        raise UserError(f"--finding.limit is {text!r}", remedy if defaults else f"{kind.name} has no limit")
    if not (value := _positive(number)):
        raise UserError(
            f"--finding.limit is {text!r}",
            f"give a plain number above 0 and no spaces, as in {kind.name}.{name}={defaults[name]:.12g}",
        )
    return (kind.name, name), value


def _silence(text: str) -> tuple[str, ...]:
    kind_name, colon, job = text.partition(":")
    kind = _kind(kind_name, "--finding.silence")
    if not colon:
        return (kind.name, *_EVERY_JOB)
    job, namespace = job.rsplit("@", 1) if "@" in job else (job, "default")
    if not job or not namespace:
        raise UserError(f"--finding.silence is {text!r}", "write KIND, KIND:JOB or KIND:JOB@NAMESPACE")
    return kind.name, namespace, job


def _positive(text: str) -> float | None:
    try:
        return float(text) if 1e-9 <= float(text) < math.inf else None
    except ValueError:
        return None
