"""The evaluations that one node's updates cause, and whether each found its job dead.

Everything is judged afterwards, from Raft indexes: no poll sees a job that is pending for a millisecond.
"""

import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

from allocscope.nomad.allocation import parent_job
from allocscope.nomad.api import ApiError, Client, Forbidden, NotFound, Throttled, Unreachable, segment
from allocscope.nomad.wire import ENDED_SOMETIME, ENDED_STATUSES, Present, WireAllocation, WireStub

Allocs = Literal["terminal", "live", "system"]
JobKey = tuple[str, str]

# A server walks its table of evaluations until a page is full, so the usual page is short.
SHORT_PAGE = 10
MAX_PAGE = 5000
MAX_PAGES = 10
MAX_EVALUATIONS = 20_000
# Asking about a job takes up to three indexed requests.
JOBS_PER_ROUND = 10
MAX_WAITING_JOBS = 200

_FINAL_STATUSES = ("complete", "failed", "canceled")
_NEVER = sys.maxsize


class Evaluation(Struct, gc=False):
    ID: str
    JobID: str
    Namespace: str = "default"
    Type: str = ""
    TriggeredBy: str = ""
    NodeID: str = ""
    Status: str = ""
    CreateIndex: int = 0
    ModifyIndex: int = 0
    CreateTime: int = 0

    def __post_init__(self) -> None:
        # Thousands of rows would each hold their own copy.
        for name in ("JobID", "Namespace", "Type", "TriggeredBy", "NodeID", "Status"):
            setattr(self, name, sys.intern(getattr(self, name)))


class _Rows(NamedTuple):
    """A node's newest evaluations."""

    rows: list[Evaluation]
    table_index: int
    # Whether they reach back far enough.
    complete: bool


class _JobState(Struct, gc=False):
    CreateIndex: int = 0
    ModifyIndex: int = 0


class _Span(NamedTuple):
    """When an allocation or an evaluation kept its job from being dead."""

    from_index: int
    to_index: int
    # An ended allocation can be modified again, which moves its index but not this.
    to_time: float = float("inf")

    def covers(self, evaluation: Evaluation) -> bool:
        return self.from_index < evaluation.CreateIndex <= self.to_index and (
            evaluation.CreateTime / 1e9 < self.to_time
        )


class _JobHere(Struct, gc=False):
    name: str
    spans: list[_Span]
    # How many more allocations would make up all that the job ever had. Negative if that cannot be told.
    missing: int


class EvaluationCounts(Struct):
    evaluations: Counter[tuple[str, str, Allocs]]
    revivals: Counter[JobKey]
    dropped: Counter[str]

    @classmethod
    def empty(cls) -> "EvaluationCounts":
        return cls(Counter(), Counter(), Counter())


class EvaluationLog:
    """Counts each of one node's evaluations once. A call that fails loses nothing, and may be repeated."""

    def __init__(self, node_id: str, since: float) -> None:
        self.node_id = node_id
        # What one query of the table costs the servers, as far as we can tell.
        self.query_seconds = 0.0
        # An evaluation is new if it is past either mark. Time alone serves at the start, and after a restore.
        self._seen_index = _NEVER
        self._seen_time = int(since * 1e9)
        self._waiting: deque[tuple[str, list[Evaluation]]] = deque()
        # What the servers have shown that they can do: list all namespaces at once, and newest first.
        self._has_wildcard: bool | None = None
        self._has_order = True

    @property
    def has_waiting_jobs(self) -> bool:
        return bool(self._waiting)

    def count_new(self, client: Client, job_count: int, namespaces: Collection[str] = ()) -> EvaluationCounts:
        """`job_count` is about how many jobs have allocations here, in `namespaces`."""
        found = EvaluationCounts.empty()
        rows, table_index, complete = self._look(client, job_count, namespaces)
        new = [row for row in rows if self._is_new(row)]
        needed = {(row.Namespace, row.JobID) for row in new if row.Type != "system"}
        jobs = self._jobs_here(client, needed) if needed else {}
        if not complete and all(map(self._is_new, rows)):
            found.dropped["evaluations"] += 1
        ended: dict[JobKey, list[Evaluation]] = defaultdict(list)
        for row in new:
            key = row.Namespace, row.JobID
            here = jobs.get(key)
            allocs: Allocs = "system"
            if row.Type != "system":
                # The servers forget only allocations that have ended.
                allocs = "live" if here and _covered(row, here.spans) else "terminal"
            found.evaluations[row.Namespace, here.name if here else parent_job(row.JobID), allocs] += 1
            if allocs == "terminal":
                ended[key].append(row)
        self._sort_out(ended, jobs, rows, found)
        newest = max(new, key=lambda row: row.CreateTime, default=None)
        if newest:
            self._seen_index = max(row.CreateIndex for row in new)
            self._seen_time = max(self._seen_time, newest.CreateTime)
        elif self._seen_index == _NEVER:
            self._seen_index = max([table_index, *(row.CreateIndex for row in rows)])
        return found

    def count_revivals(self, client: Client, found: EvaluationCounts) -> None:
        """Asks the servers about a few of the jobs that are waiting for that."""
        for _ in range(min(JOBS_PER_ROUND, len(self._waiting))):
            name, evaluations = self._waiting[0]
            try:
                if revivals := _revivals(client, evaluations):
                    found.revivals[evaluations[0].Namespace, name] += revivals
            except (Unreachable, Throttled):
                raise
            except ApiError:
                # One job, such as one whose id ends like another route, must not hold up the rest for ever.
                found.dropped["job_revivals"] += len(evaluations)
            self._waiting.popleft()

    def _is_new(self, row: Evaluation) -> bool:
        return row.CreateIndex > self._seen_index or row.CreateTime > self._seen_time

    def _look(self, client: Client, job_count: int, namespaces: Collection[str]) -> _Rows:
        if self._has_order and self._has_wildcard is not False:
            rows = self._fetch(client, SHORT_PAGE, 1, 1)
            if self._has_order and not rows.complete:
                # With the burst before the new ones too, which tells whether the servers had finished it.
                rows = self._fetch(client, min(MAX_PAGE, 200 + 4 * job_count), MAX_PAGES, 2)
            if not self._has_wildcard:
                everywhere = client.page("/v1/evaluations", Present, {"namespace": "*", "per_page": 1})
                self._has_wildcard = bool(everywhere.value) or None
            if self._has_order and self._has_wildcard:
                return rows
        # Servers before 1.2.4 take `*` for a namespace's name, and find nothing in it.
        return self._fetch_whole(client, ["*"] if self._has_wildcard else sorted({"default", *namespaces}))

    def _fetch_whole(self, client: Client, namespaces: Sequence[str]) -> _Rows:
        """For servers before 1.3, which neither filter nor sort."""
        rows: list[Evaluation] = []

        def take(row: Evaluation) -> None:
            if self._is_ours(row):
                rows.append(row)
            if len(rows) >= 2 * MAX_EVALUATIONS:
                keep_newest()

        def keep_newest() -> None:
            rows.sort(key=lambda row: -row.CreateIndex)
            del rows[MAX_EVALUATIONS:]

        began = time.monotonic()
        indexes = []
        for namespace in namespaces:
            try:
                indexes.append(
                    client.stream("/v1/evaluations", Evaluation, take, self._query(namespace)).last_index
                )
            except Forbidden:
                # Later servers, too, leave out a namespace that the token may not read.
                if not indexes and namespace == namespaces[-1]:
                    raise
        self.query_seconds = time.monotonic() - began
        if rows and self._has_wildcard is None:
            self._has_wildcard = False
        keep_newest()
        return _Rows(rows, min(indexes), len(rows) < MAX_EVALUATIONS)

    def _query(self, namespace: str) -> dict[str, str]:
        return {
            "namespace": namespace,
            "filter": f'NodeID == "{self.node_id}" and TriggeredBy == "node-update"',
        }

    def _is_ours(self, row: Evaluation) -> bool:
        """Servers before 1.3 ignore the filter."""
        return row.NodeID == self.node_id and row.TriggeredBy == "node-update"

    def _fetch(self, client: Client, per_page: int, max_pages: int, old_bursts: int) -> _Rows:
        params = self._query("*") | {"reverse": "true", "per_page": str(per_page)}
        rows: dict[str, Evaluation] = {}
        began = time.monotonic()
        for number, page in enumerate(client.pages("/v1/evaluations", Evaluation, params), 1):
            self.query_seconds = (time.monotonic() - began) / number
            # Some versions compare page tokens as text, and so begin again when an index gains a digit.
            repeats = bool(page.value) and all(row.ID in rows for row in page.value)
            rows.update((row.ID, row) for row in page.value if self._is_ours(row))
            if page.value:
                self._has_wildcard = True
                self._has_order = all(a.CreateIndex >= b.CreateIndex for a, b in pairwise(page.value))
            old = {row.CreateIndex for row in rows.values() if not self._is_new(row)}
            complete = not page.next_token or len(old) >= old_bursts
            if (
                complete
                or repeats
                or not self._has_order
                or number >= max_pages
                or len(rows) >= MAX_EVALUATIONS
            ):
                break
        return _Rows(list(rows.values()), page.last_index, complete)

    def _jobs_here(self, client: Client, needed: set[JobKey]) -> dict[JobKey, _JobHere]:
        jobs: dict[JobKey, _JobHere] = {}

        def take(wire: WireAllocation) -> None:
            key = wire.Namespace or "default", wire.JobID
            if key not in needed:
                return
            if key not in jobs:
                name = parent_job(wire.JobID, wire.Job.ParentID if wire.Job else None)
                # Only a child job is never registered anew, with other counts.
                groups = wire.Job.TaskGroups if wire.Job and name != wire.JobID else None
                jobs[key] = _JobHere(sys.intern(name), [], sum(group.Count for group in groups or ()))
            here = jobs[key]
            here.spans.append(_allocation_span(wire, wire.ClientStatus in ENDED_STATUSES))
            replaced = wire.PreviousAllocation or wire.NextAllocation or wire.FollowupEvalID
            here.missing = -1 if replaced or wire.DesiredStatus != "run" else here.missing - 1

        client.stream(f"/v1/node/{self.node_id}/allocations", WireAllocation, take)
        return jobs

    def _sort_out(
        self,
        ended: dict[JobKey, list[Evaluation]],
        jobs: dict[JobKey, _JobHere],
        rows: list[Evaluation],
        found: EvaluationCounts,
    ) -> None:
        """A large burst is mostly of child jobs that ran only here, and those need no further request."""
        history: dict[JobKey, list[_Span]] = defaultdict(list)
        for row in rows:
            history[row.Namespace, row.JobID].append(_evaluation_span(row))
        for key, evaluations in ended.items():
            here = jobs.get(key)
            name = here.name if here else parent_job(key[1])
            if here and here.missing == 0 and len(ended) > JOBS_PER_ROUND:
                found.revivals[key[0], name] += sum(not _covered(each, history[key]) for each in evaluations)
            elif len(self._waiting) < MAX_WAITING_JOBS:
                self._waiting.append((name, evaluations))
            else:
                found.dropped["job_revivals"] += len(evaluations)


def _revivals(client: Client, evaluations: list[Evaluation]) -> int:
    """How many of these evaluations of one job came when it had no live allocation and no open evaluation."""
    path = f"/v1/job/{segment(evaluations[0].JobID)}"
    params = {"namespace": evaluations[0].Namespace}
    try:
        job = client.get(path, _JobState, params).value
    except NotFound:
        return 0
    # A change of status moves the job's index.
    possible = [each for each in evaluations if job.CreateIndex < each.CreateIndex <= job.ModifyIndex]
    if not possible:
        return 0
    spans = [_evaluation_span(each) for each in client.rows(f"{path}/evaluations", Evaluation, params)]
    for stub in client.rows(f"{path}/allocations", WireStub, {**params, "all": "true"}):
        ended = stub.ClientStatus in ENDED_STATUSES or stub.DesiredStatus in ("stop", "evict")
        spans.append(_allocation_span(stub, ended))
    return sum(not _covered(each, spans) for each in possible)


def _covered(evaluation: Evaluation, spans: Iterable[_Span]) -> bool:
    return any(span.covers(evaluation) for span in spans)


def _evaluation_span(evaluation: Evaluation) -> _Span:
    return _Span(
        evaluation.CreateIndex, evaluation.ModifyIndex if evaluation.Status in _FINAL_STATUSES else _NEVER
    )


def _allocation_span(stub: WireStub, ended: bool) -> _Span:
    if not ended:
        return _Span(stub.CreateIndex, _NEVER)
    times = [state.ended_at() for state in (stub.TaskStates or {}).values()]
    known = times and min(times) > ENDED_SOMETIME
    return _Span(stub.CreateIndex, stub.ModifyIndex, max(times) if known else float("inf"))
