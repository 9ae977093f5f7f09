"""The name of each kernel id, for as long as anything can still count under it."""

from collections.abc import Callable, Iterable

from allocscope.attribution import ids
from allocscope.attribution.ledger import Account, Ledger
from allocscope.model.owner import Owner, Role

NAMING_SECONDS = 2
RETIREMENT_SECONDS = 30


class Identity:
    __slots__ = (
        "account",
        "born",
        "last_active",
        "name_due",
        "owner",
        "pid",
        "release",
        "retirement",
        "superseded",
    )

    def __init__(self, now: float) -> None:
        self.born = self.last_active = now
        # Until then its counts wait for its name.
        self.name_due = now + NAMING_SECONDS
        self.owner: Owner | None = None
        # None while counts wait for the name.
        self.account: Account | None = None
        self.pid = 0
        # Takes the id out of the kernel table that hands it out.
        self.release: Callable[[], None] | None = None
        # For how many seconds it is kept while unused.
        self.retirement = RETIREMENT_SECONDS
        # When a later start of the same task or helper took this one's place.
        self.superseded: float | None = None


class Registry:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.identities: dict[int, Identity] = ledger.new_table()
        # Asked once about each id that turns up unannounced.
        self.on_unknown: Callable[[int], None] = lambda _: None
        # Rises whenever an owner other than a host process is named.
        self.namings = 0
        self._latest: dict[Owner, Identity] = ledger.new_table()
        self._serial = ids.FIRST_PYTHON_SERIAL

    def mint(self, role: Role) -> int:
        self._serial += 1
        return ids.make_id(self._serial, role)

    def expect(self, owner_id: int, pid: int = 0) -> Identity:
        identity = self.identities.get(owner_id)
        if identity is None:
            identity = self.identities[owner_id] = Identity(self.ledger.clock())
        identity.pid = pid or identity.pid
        return identity

    def name(self, owner_id: int, owner: Owner, pid: int = 0, *, supersede: bool = True) -> Identity:
        """An id is named once; later names change nothing. It takes the place of its owner's earlier id."""
        identity = self.expect(owner_id, pid)
        if identity.owner is None:
            identity.account = self.ledger.account(owner)
            identity.account.holders += 1
            self.namings += owner.role != "host"
            identity.owner = identity.account.owner
            if supersede and owner.task and owner.role != "runtime":
                if earlier := self._latest.get(owner):
                    earlier.superseded = self.ledger.clock()
                self._latest[identity.owner] = identity
        return identity

    def owner(self, owner_id: int) -> Owner | None:
        identity = self.identities.get(owner_id)
        return identity.owner if identity else None

    def knows(self, owner: Owner) -> bool:
        """Whether this task or helper has an id."""
        return owner in self._latest

    def resolve(self, owner_id: int) -> Identity:
        """Its account is None while counts should wait, and the role's own once they have waited enough."""
        identity = self.identities.get(owner_id)
        if identity is None:
            identity = self.expect(owner_id)
            self.on_unknown(owner_id)
        if identity.account is None:
            nameless = not owner_id >> ids.ROLE_BITS
            if nameless or self.ledger.clock() >= identity.name_due:
                identity.account = self.ledger.unnamed(ids.role_of(owner_id))
        return identity

    def retire(self, in_use: Iterable[int]) -> set[int]:
        """Forget the ids that have long been unused, and return them so that their rows can go."""
        now = self.ledger.clock()
        for owner_id in in_use:
            if identity := self.identities.get(owner_id):
                identity.last_active = now
        retired = set()
        for owner_id, identity in self.identities.items():
            if now - identity.last_active < identity.retirement:
                continue
            if identity.release:
                # A probe may have looked the id up a moment ago, so its rows stay until the next round.
                identity.release()
                identity.release = None
            else:
                retired.add(owner_id)
        for owner_id in retired:
            self._forget(self.identities.pop(owner_id))
        return retired

    def _forget(self, identity: Identity) -> None:
        if identity.owner and identity.account:
            identity.account.holders -= 1
            identity.account.last_active = max(identity.account.last_active, identity.last_active)
            if self._latest.get(identity.owner) is identity:
                del self._latest[identity.owner]
