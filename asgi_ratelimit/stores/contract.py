"""What every store does. `core.step` defines the operations.

What a store's table of records provides. The store holds its lock meanwhile.

Calling the user's `store_credentials`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from ..core.limit import Limit
from ..core.step import Charge, Op, Outcome, Verdict
from ..runtime.cache import BoundedCache
from ..runtime.io import IO, Coro


class StoreError(Exception):
    """The store could not answer. The message says why, and never holds a password."""

    def __init__(self, message: str, *, maybe_applied: bool = False) -> None:
        super().__init__(message)
        # If so, sending the command again could apply it twice.
        self.maybe_applied = maybe_applied


class Unsupported(StoreError):
    """The store works, but lacks a command or a right that this needs. Asking again is no use."""


class Refused(StoreError):
    """The store answers, and turns our login or our set-up down. Waiting will not mend that."""


class WouldEvict(StoreError):
    """The store works, but takes no quota, since it would evict it."""


class StoreFull(StoreError):
    """An embedded store has no room for another quota, and may evict nothing to make some."""

    def __init__(self) -> None:
        super().__init__("it is full of live quotas; raise max_keys")


class StartAgain(Exception):
    """Nothing was applied, and the step is to be started again."""

    # Seconds of `store_timeout` that the step has used so far.
    waited = 0.0


class Regroup(StartAgain):
    """The store has just learned that it must group charges otherwise."""


class NewRun(StartAgain):
    """A step was held back, as the first to meet this run of a server. It may now be sent."""

    def __init__(self, server: str, run: str, started_at: float) -> None:
        self.server = server
        self.run = run
        # On the monotonic clock, and out by up to a second.
        self.started_at = started_at


class Store(Protocol):
    """All that a request needs, and all that a layer wraps."""

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        """Apply `op` to all the charges, on the store's clock.

        Reading the records, deciding and writing them is one atomic act for everyone who shares
        the store, and happens at most once. Every promise of the limiter rests on that.
        """


class Totals(NamedTuple):
    allowed: int
    denied: int
    keys: int | None


class Counts(NamedTuple):
    """One minute's requests, by the caller's readable name. See `stores.shared`."""

    allowed: Mapping[str, int]
    denied: Mapping[str, int]


class Event(NamedTuple):
    """Something that one process tells all the others. See `fleet.broadcast`."""

    # Random, so that a log that was lost and begun again cannot pass for the old one.
    id: str
    # One word.
    kind: str
    # At most a few hundred characters.
    payload: str


class Note(NamedTuple):
    """What to write under a name that all processes share. See `stores.shared`."""

    text: str
    # After this long, a store may forget it.
    lifetime: int
    # If so, a store that evicts by TTL gives it none, so there must be few such names.
    must_stay: bool = False


# Is given a note's text, which is empty if there is none. It may be called more than once.
NoteChange: TypeAlias = Callable[[str], Note]


class EventLog(Protocol):
    async def publish(self, io: IO, events: Sequence[Event]) -> None:
        """Add one or more to the end of the log, atomically."""

    async def events_from(self, io: IO, id: str) -> list[Event]:
        """That event and all after it or, if the log does not have it, only the newest."""


class Notes(Protocol):
    async def read(self, io: IO, names: Sequence[str]) -> list[str]:
        """The text of each note, which is empty if there is none."""

    async def update(self, io: IO, name: str, change: NoteChange) -> str:
        """Change a note atomically, and return its new text."""


class Rankings(Protocol):
    async def add(self, io: IO, minute: int, counts: Counts) -> None:
        """Add to that minute's counts atomically, and keep only the highest."""

    async def read(self, io: IO, minutes: range) -> list[Counts]: ...


class Shared(NamedTuple):
    """What processes share besides budgets. A store with a table gets it from `stores.shared`.

    Each call may raise StoreError, which is Unsupported if the store lacks what that part needs.
    """

    events: EventLog
    notes: Notes
    rankings: Rankings


class Backend(Store, Protocol):
    """A store at the bottom of the layers. Whatever waits may raise StoreError."""

    def reach(self) -> str:
        """What the store is and who shares it, as a phrase for the log."""

    def can_peek(self, limit: Limit) -> bool: ...

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None: ...

    async def totals(self, io: IO, limit: Limit) -> Totals: ...

    def shared(self) -> Shared: ...

    async def clear(self, io: IO) -> None:
        """Forget every budget and total under this store's prefix."""

    async def describe(self, io: IO) -> Mapping[str, str]:
        """Try the store, and say what it is and what it supports."""

    async def close(self, io: IO) -> None:
        """Let go of files and connections. The next use opens them again."""


class Status(NamedTuple):
    """Of the server that holds one budget, as far as is known without asking it."""

    # Tells the nodes of a cluster apart.
    server: str = ""
    is_down: bool = False
    # On the monotonic clock.
    recovered_at: float = -inf


@dataclass(frozen=True, slots=True)
class Missed:
    """What a store has missed of one rate: `reset`, `level` and `charge`, in that order."""

    # A store ignores an id that it has applied before. Empty if applying it twice does no harm.
    id: str
    # The run of the server that this was worked out for. Any other raises NewRun.
    run: str
    reset: bool
    # At least as much must be spent as this shows.
    level: Verdict | None
    # Whether `level` dates from before the store restarted. If so, the store counts the highest
    # such level once, apart from whatever has been added since.
    is_baseline: bool
    # An adjustment. For a quota, its `entry` does all of this, and is sent with POST.
    charge: Charge


class Editions(BoundedCache[tuple[str, str], int]):
    """By a quota's tag and owner: the edition of its books that this process has been given.

    A server sends the books with its answer when they are newer, for the standby to copy.
    """

    def __init__(self) -> None:
        super().__init__(65_536)


class Recoverable(Backend, Protocol):
    """A backend that can fail. `step` and `replay` may also raise StartAgain."""

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        """The charges that can go in one step, in the order in which to send them."""

    def status(self, charge: Charge) -> Status: ...

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        """Apply one group's worth of rates, and report on as many of those budgets as it can."""

    async def sweep(self, io: IO) -> None:
        """Delete some expired quotas, if that is due and steps do not. It is called often."""


Key = TypeVar("Key")
T = TypeVar("T")


class Table(Protocol[Key]):
    def find(self, tag: str, who: str) -> tuple[Key, bytes | None]:
        """The key of the budget that `who` has under a limit's tag, and its record if any."""

    def get(self, key: Key, /) -> bytes | None: ...

    def replace(self, key: Key, record: bytes, /) -> object:
        """Overwrite a record with one of the same length, which needs no accounting."""

    def put(self, key: Key, record: bytes, old: bytes | None) -> None: ...

    def delete(self, key: Key, old: bytes) -> None: ...

    def note(self, name: bytes) -> bytes | None:
        """Notes hold what is not a budget. They neither expire nor count towards `max_keys`."""

    def put_note(self, name: bytes, value: bytes | None) -> None:
        """None deletes it."""


class WithNotes(Protocol):
    """A store's way to run one transaction on its table's notes."""

    def __call__(
        self, io: IO, work: Callable[[Table[Any]], T], names: Sequence[bytes], *, writes: bool
    ) -> Coro[T]:
        """`work` touches only the notes with these names, and changes them only if `writes`."""


class EmbeddedTable(Table[Key], Protocol):
    """What eviction and the journal need besides."""

    def scan(self, most: int) -> list[tuple[Key, bytes]]:
        """The next records of an endless round of the table, none of them twice."""

    def count(self) -> int:
        """The number of records."""

    def size(self) -> int:
        """The bytes of all the records."""

    def scan_notes(self, prefix: bytes, most: int) -> list[bytes]:
        """The next values of an endless round of the notes with this prefix, none of them twice."""


def log_in_with(credentials: Callable[[], Any]) -> tuple[str | bytes | None, str | bytes]:
    """The user name and password for a new connection."""
    try:
        login = credentials()
    except BaseException as error:
        # Only the type, since the message may quote a secret.
        raise StoreError(f"store_credentials raised {type(error).__name__}") from None
    match login:
        case (str() | bytes() | None as username, str() | bytes() as password):
            return username, password
    raise StoreError("store_credentials must return a user name (or None) and a password")
