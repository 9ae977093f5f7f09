"""What a rule returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from allocscope.model.owner import Owner, Role

Severity = Literal["critical", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
# A rate this many times its limit is critical.
CRITICAL_FACTOR = 10

_ROLE_NAMES = {
    "agent": "the Nomad agent",
    "consul": "Consul",
    "runtime": "the container runtime",
    "host": "a process outside Nomad",
}
_PROCESS_NAMES = {"remote": "another host", "kernel": "the kernel", "other": "a mix of brief host processes"}


class Culprit(NamedTuple):
    """One owner. Suspects and victims have the same form."""

    role: Role
    alloc_id: str
    task: str
    process: str
    pid: int | None
    namespace: str
    nomad_job: str
    task_group: str
    evidence: str
    # Its own part of the load, from 0 to 1.
    own_share: float

    @property
    def owner(self) -> Owner:
        return Owner(self.role, self.alloc_id, self.task, self.process)


class Party(NamedTuple):
    """The owners of one job, summed. An owner that belongs to no job is a party by itself."""

    # The job, the command name or the role.
    name: str
    share: float
    evidence: str
    # Heaviest first.
    members: Sequence[Culprit]

    @property
    def job(self) -> tuple[str, str] | None:
        first = self.members[0]
        return (first.namespace, first.nomad_job) if first.nomad_job else None

    @property
    def subject(self) -> str:
        """How a sentence refers to it."""
        first = self.members[0]
        if first.nomad_job:
            return f"job {self.name}"
        if first.alloc_id:
            return f"allocation {self.name}"
        if first.process in _PROCESS_NAMES:
            return _PROCESS_NAMES[first.process]
        return f"the host's {first.process}" if first.process else _ROLE_NAMES.get(first.role, first.role)


class Advice(NamedTuple):
    cause: str
    remedy: str


@dataclass
class Finding:
    severity: Severity
    # One of its kind's causes, as alerts carry it.
    cause: str
    # How many times over its limit the load is, which orders findings of one severity.
    excess: float
    # What is wrong and who does it, in one short sentence.
    headline: str
    # The figures, in one sentence.
    summary: str
    advice: Sequence[Advice]
    # Measured to cause it. Like the suspects and the victims, largest share first.
    culprits: Sequence[Party]
    evidence: Sequence[str] = ()
    # They may cause it, but nothing measured proves that.
    suspects: Sequence[Party] = ()
    # They suffer from what others do.
    victims: Sequence[Party] = ()
    # For something that grows, how long it can go on at this pace.
    seconds_left: float | None = None
    # Where culprits have troubles of their own, the cause of each, and those whose trouble is only `info`.
    causes: Mapping[Owner, str] = field(default_factory=dict)
    harmless: Collection[Owner] = ()
    # The kind of another finding, of which this one is a consequence.
    part_of: str | None = None
    # As its kind has it.
    each_job: bool = False

    def __post_init__(self) -> None:
        self.headline = self.headline[:1].upper() + self.headline[1:]


def severity_of(excess: float) -> Severity:
    return "critical" if excess >= CRITICAL_FACTOR else "warning"


def who(parties: Sequence[Party], otherwise: str = "an unnamed process") -> str:
    """The subject of a headline, always in the singular."""
    if not parties:
        return otherwise
    more = sum(party.share >= parties[0].share / 20 for party in parties[1:])
    return parties[0].subject + (f" (and {more:,} more)" if more else "")
