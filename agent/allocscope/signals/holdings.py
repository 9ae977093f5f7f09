"""What each owner's live processes hold: memory, threads and open files."""

from allocscope.attribution.levels import Levels, Values
from allocscope.attribution.registry import Registry
from allocscope.kernel.layouts.usage import Headcount
from allocscope.model import metrics
from allocscope.model.owner import Role
from allocscope.signals.shared_pages import SharedPages

_METRICS = (
    metrics.PROCESSES,
    metrics.THREADS,
    metrics.OPEN_FILES,
    metrics.MEMORY_RSS,
    metrics.MEMORY_ANON,
    metrics.MEMORY_SHARED,
    metrics.MEMORY_SWAP,
    metrics.ZOMBIES,
    metrics.OPEN_FILES_LIMIT,
)
# Nearly always zero, so only the node's sums say so. For an owner, `processes` shows that they were measured.
_SPARSE = (metrics.MEMORY_SHARED, metrics.MEMORY_SWAP, metrics.ZOMBIES)
_NOTABLE_SHARE_OF_FILE_LIMIT = 0.1


class Holdings:
    def __init__(self, registry: Registry, shared_pages: SharedPages) -> None:
        self._registry = registry
        self._shared_pages = shared_pages
        self._levels = Levels(registry.ledger, _METRICS)
        # The counts that have yet to be published, by owner id. None stands for an owner that has ended.
        self.changes: dict[int, Headcount | None] = {}
        self._roles: set[str] = set()

    def publish(self) -> None:
        self._shared_pages.begin_reading()
        again: dict[int, Headcount | None] = {}
        for owner_id, count in self.changes.items():
            if not count:
                self._levels.remove(owner_id)
                self._shared_pages.forget(owner_id)
                continue
            identity = self._registry.resolve(owner_id)
            if account := identity.account:
                self._levels.set(owner_id, account, self._values(owner_id, count))
                if account.owner.role not in self._roles:
                    self._serve_zeros(account.owner.role)
            if not identity.owner or owner_id in self._shared_pages.sharing:
                again[owner_id] = count
        self.changes = again

    def _values(self, owner_id: int, count: Headcount) -> Values:
        anon, shared = self._shared_pages.count_once(owner_id, count)
        near_limit = count.fullest_files >= _NOTABLE_SHARE_OF_FILE_LIMIT * count.fullest_limit
        return (
            count.processes,
            count.threads,
            count.open_files,
            count.rss,
            anon,
            shared or None,
            count.swap or None,
            count.zombies or None,
            count.fullest_limit if near_limit else None,
        )

    def _serve_zeros(self, role: Role) -> None:
        self._roles.add(role)
        ledger = self._registry.ledger
        for metric in _SPARSE:
            ledger.cell(ledger.unnamed(role), metric)
