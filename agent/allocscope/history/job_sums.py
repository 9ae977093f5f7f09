"""A job's sum is stored as what it has beyond its owners, which seldom changes. That saves a third."""

import re
from collections.abc import Sequence
from itertools import count, filterfalse, repeat
from typing import NamedTuple

from allocscope.history.reading import Column

# These names and patterns are part of the stored format, and must not follow the metric table.
_PREFIX, _JOB_PREFIX, _ALLOCATIONS = "allocscope_", "allocscope_job_", "allocscope_alloc_info"
_TASK = b'"task"'
_TEXT = r'"(?:[^"\\]++|\\.)*+"'
_ALLOCATION = re.compile(
    rf"alloc_id=({_TEXT}),(namespace={_TEXT},nomad_job={_TEXT},task_group={_TEXT})".encode()
)
_OWNER = re.compile(
    rf"(?:role=({_TEXT}),)?alloc_id=({_TEXT}),task={_TEXT}(?:,process={_TEXT})?(.*)".encode(), re.DOTALL
)
# When no more than these come or go, finding their owners is quicker than reading all labels anew.
_FEW_ALLOCATIONS = 10


class _Links(NamedTuple):
    owners: Sequence[bytes]
    jobs: Sequence[bytes]
    # For each owner, the position of its job's sum, or one past the last.
    positions: list[int]


def sources_of(name: str) -> tuple[str, ...]:
    """The metrics from which this one is converted."""
    if name.startswith(_JOB_PREFIX):
        return name, _PREFIX + name.removeprefix(_JOB_PREFIX), _ALLOCATIONS
    return (name,)


class JobSums:
    """`sign` is -1 to take the owners' parts out, and 1 to put them back."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._allocations: Sequence[bytes] = ()
        self._job_of: dict[bytes, bytes] = {}
        self._sums: dict[bytes, bytes] = {}
        self._shared: dict[bytes, bytes] = {}
        self._links: dict[str, _Links] = {}

    def convert(self, name: str, sources: Sequence[Column]) -> Column:
        """`sources` are the columns that `sources_of` names. Any other metric comes back as it is."""
        if len(sources) == 1 or not sources[0].labels:
            return sources[0]
        jobs, owners, allocations = sources
        self._note_allocations(allocations.labels)
        sums = [0] * (len(jobs.labels) + 1)
        for position, value in zip(
            self._positions(name, owners.labels, jobs.labels), owners.values, strict=True
        ):
            sums[position] += value
        return jobs._replace(
            values=[own + self._sign * part for own, part in zip(jobs.values, sums, strict=False)]
        )

    def _note_allocations(self, labels: Sequence[bytes]) -> None:
        if labels is self._allocations:
            return
        matches = filter(None, map(_ALLOCATION.match, sorted(labels)))
        job_of = {found[1]: self._share(found[2]) for found in matches}
        changed = {alloc_id for alloc_id, _ in job_of.items() ^ self._job_of.items()}
        self._allocations, self._job_of, self._links = labels, job_of, {}
        if len(changed) > _FEW_ALLOCATIONS:
            self._sums, self._shared = {}, {}
            return
        for alloc_id in changed:
            for text in [text for text in self._sums if alloc_id in text]:
                del self._sums[text]

    def _positions(self, name: str, owners: Sequence[bytes], jobs: Sequence[bytes]) -> list[int]:
        links = self._links.get(name)
        if not links or links.owners is not owners or links.jobs is not jobs:
            for text in filterfalse(self._sums.__contains__, owners):
                self._sums[text] = self._sum_of(text)
            position = dict(zip(jobs, count()))
            found = list(map(position.get, map(self._sums.__getitem__, owners), repeat(len(jobs))))
            links = self._links[name] = _Links(owners, jobs, found)
        return links.positions

    def _sum_of(self, owner_labels: bytes) -> bytes:
        owner = _OWNER.match(owner_labels)
        job = self._job_of.get(owner[2]) if owner else None
        return self._share(b"%b,role=%b%b" % (job, owner[1] or _TASK, owner[3]) if owner and job else b"?")

    def _share(self, text: bytes) -> bytes:
        return self._shared.setdefault(text, text)
