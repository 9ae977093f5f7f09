"""A job's sum is stored as what it has beyond its owners, which seldom changes. That saves a third."""

import re
from collections.abc import Callable, Sequence
from operator import is_
from typing import NamedTuple

from allocscope.history.reading import Column

# These names and patterns are part of the stored format, and must not follow the metric table.
_PREFIX, _JOB_PREFIX, _ALLOCATIONS = "allocscope_", "allocscope_job_", "allocscope_alloc_info"
_TASK = '"task"'
_TEXT = r'"(?:[^"\\]++|\\.)*+"'
_ALLOCATION = re.compile(rf"alloc_id=({_TEXT}),(namespace={_TEXT},nomad_job={_TEXT},task_group={_TEXT})")
_OWNER = re.compile(
    rf"(?:role=({_TEXT}),)?alloc_id=({_TEXT}),task={_TEXT}(?:,process={_TEXT})?(.*)", re.DOTALL
)


class _Links(NamedTuple):
    owners: Sequence[str]
    jobs: Sequence[str]
    # For each owner, the position of its job's sum, or one past the last.
    positions: list[int]


class JobSums:
    """`sign` is -1 to take the owners' parts out, and 1 to put them back."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._allocations: Sequence[str] = ()
        self._job_of: dict[str, str] = {}
        self._sums: dict[str, str] = {}
        self._links: dict[str, _Links] = {}
        self._last: dict[str, tuple[tuple[Column, Column], Column]] = {}

    def convert(self, name: str, column_of: Callable[[str], Column]) -> Column:
        """Any other metric comes back as it is."""
        jobs = column_of(name)
        if not name.startswith(_JOB_PREFIX) or not jobs.labels:
            return jobs
        self._note_allocations(column_of(_ALLOCATIONS).labels)
        owners = column_of(_PREFIX + name.removeprefix(_JOB_PREFIX))
        if name in self._last and all(map(is_, self._last[name][0], (owners, jobs))):
            return self._last[name][1]
        sums = [0] * (len(jobs.labels) + 1)
        for position, value in zip(
            self._positions(name, owners.labels, jobs.labels), owners.values, strict=True
        ):
            sums[position] += value
        result = jobs._replace(
            values=[own + self._sign * part for own, part in zip(jobs.values, sums, strict=False)]
        )
        self._last[name] = (owners, jobs), result
        return result

    def _note_allocations(self, labels: Sequence[str]) -> None:
        if labels is not self._allocations:
            self._allocations = labels
            self._job_of = {found[1]: found[2] for found in map(_ALLOCATION.match, sorted(labels)) if found}
            self._sums, self._links, self._last = {}, {}, {}

    def _positions(self, name: str, owners: Sequence[str], jobs: Sequence[str]) -> list[int]:
        links = self._links.get(name)
        if not links or links.owners is not owners or links.jobs is not jobs:
            position = {text: number for number, text in enumerate(jobs)}
            found = [position.get(self._sum_of(text), len(jobs)) for text in owners]
            links = self._links[name] = _Links(owners, jobs, found)
        return links.positions

    def _sum_of(self, owner_labels: str) -> str:
        if owner_labels not in self._sums:
            owner = _OWNER.match(owner_labels)
            job = self._job_of.get(owner[2]) if owner else None
            self._sums[owner_labels] = f"{job},role={owner[1] or _TASK}{owner[3]}" if owner and job else "?"
        return self._sums[owner_labels]
