"""What every store does, and how it fails. `core.step` defines the operations."""

from abc import abstractmethod
from binascii import unhexlify
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from math import inf
from typing import Any, Final, NamedTuple, Protocol, TypeAlias, TypeVar

from ..core.limit import Limit
from ..core.step import Charge, Op, Outcome, Verdict
from ..runtime.io import IO, Coro

Key = TypeVar("Key")
T = TypeVar("T")

WHO_LENGTH: Final = 12
# A limit's tag, and whose budget it is.
BudgetName: TypeAlias = tuple[str, str]
# How many quotas' editions a process remembers. A server sends the books with its answer when they
# are newer, for the standby to copy.
MOST_EDITIONS: Final = 65_536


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


@dataclass(eq=False)
class Regroup(Exception):
    """Nothing was applied: the store has just learned that it must group charges otherwise."""

    seconds_left: float = inf
    # The charges that are still to be sent, if the standby has dealt with others of the step.
    rest: Sequence[Charge] = ()


@dataclass(eq=False)
class NewRun(Exception):
    """A step was held back, as the first to meet this run of a server. It may now be sent.

    A run lasts from a server's start until it restarts or is replaced.
    """

    server: str
    run: str
    # On the monotonic clock, and out by up to a second.
    started_at: float
    seconds_left: float = inf


class Resumed:
    """The same IO, for a step that starts again with only part of its `store_timeout` left."""

    def __init__(self, io: IO, seconds_left: float) -> None:
        self._io = io
        self.seconds_left = seconds_left

    def __getattr__(self, name: str) -> Any:
        return getattr(self._io, name)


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

    def can_peek(self, limit: Limit) -> bool:
        return True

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
    # The run of the server that this was worked out for. Any other raises NewRun. For a quota, it
    # is how often the run had changed by then, which only the standby reads.
    run: str
    reset: bool
    # At least as much must be spent as this shows.
    level: Verdict | None
    # Whether `level` dates from before the store restarted. If so, the store counts the highest
    # such level once, apart from whatever has been added since.
    is_baseline: bool
    # An adjustment. For a quota, its `entry` does all of this, and is sent with POST.
    charge: Charge


class Recoverable(Backend):
    """A backend that can fail. `step` and `replay` may also raise Regroup and NewRun.

    Besides `status` and `replay`, a store overrides only what is unusual about it.
    """

    @abstractmethod
    def status(self, charge: Charge) -> Status: ...

    @abstractmethod
    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        """Apply one group's worth of rates, and report on as many of those budgets as it can."""

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        """The charges that can go in one step, in the order in which to send them."""
        return [list(charges)]

    def can_refund(self, limit: Limit) -> bool:
        return True

    async def recall(self, io: IO, charges: Sequence[Charge]) -> Sequence[Verdict]:
        """Peek during an outage, as a file that is locked or has no room allows."""
        return ()

    async def sweep(self, io: IO) -> None:
        """Delete some expired quotas, if that is due and steps do not. It is called often."""

    def quota_problem(self) -> str | None:
        """Why the store must not be given a quota, as far as is known without asking it."""
        return None

    def commands(self, charges: Sequence[Charge]) -> Sequence[tuple[str | bytes | int, ...]]:
        """What charging would send, for `explain`."""
        return ()


class Table(Protocol[Key]):
    """A store's records and notes. The store holds its lock while they are used."""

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


@lru_cache(maxsize=4096)
def hashed_key(tag: str, who: str) -> bytes:
    """A budget's key in a file. A caller's are neighbours, so a step usually touches one page."""
    return blake2b(who.encode(), digest_size=WHO_LENGTH).digest() + unhexlify(tag)


def log_in_with(credentials: Callable[[], Any]) -> tuple[str | bytes | None, str | bytes]:
    """The user name and password for a new connection, from the user's `store_credentials`."""
    try:
        login = credentials()
    except BaseException as error:
        # Only the type, since the message may quote a secret.
        raise StoreError(f"store_credentials raised {type(error).__name__}") from None
    match login:
        case (str() | bytes() | None as username, str() | bytes() as password):
            return username, password
    raise StoreError("store_credentials must return a user name (or None) and a password")
