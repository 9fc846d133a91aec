"""What this host has done to budgets without their store, kept in the standby's notes.

There is one note for each budget, as JSON, so a worker can send what another one recorded.

Another note says when this host noticed that each server had restarted. Whatever the standby heard
from that server before then may be what the server has forgotten.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from secrets import token_urlsafe
from time import monotonic
from typing import Any, Final, NamedTuple

from ...core.algorithms import ALGORITHMS
from ...core.limit import Limit
from ...core.periods import UNKNOWN_SCHEDULE
from ...core.step import NEWEST_TICKET, Charge
from ..contract import EmbeddedTable, NewRun, Table

MOST_ENTRIES: Final = 100_000

# The 1 is the version of the format.
_ENTRY: Final = b"journal/1/"
_SIZE: Final = b"journal-size/1"

_SERVERS: Final = b"servers/1"
# A server gives its uptime in whole seconds.
_UPTIME_ERROR_SECONDS: Final = 1
_MOST_EARLIER_RUNS: Final = 8


@dataclass
class Changes:
    id: str = field(default_factory=lambda: token_urlsafe(12))
    # Whether the budget was reset, and whether it was raised, as it is for a pause.
    reset: bool = False
    raised: bool = False
    # Spent less refunded, since any reset.
    amount: int = 0
    # The ticket of the oldest refunded charge that the store itself had admitted. For a quota: of
    # the latest change, which shows the period that the amount belongs to.
    ticket: int = NEWEST_TICKET
    # The rest is a quota's. These are the times and amounts of what `amount` cannot hold: spending
    # of earlier periods, and refunds of what the store has.
    earlier: list[tuple[int, int]] = field(default_factory=list)
    # Refused charges that the store may have admitted: the time, the amount, and the quota's
    # `written_at`. Each is refunded, unless that shows that the quota has not changed.
    doubted: list[tuple[int, int, int]] = field(default_factory=list)


@dataclass
class Entry:
    limit: Limit
    who: str
    # When the standby last heard of this budget from the store, on the standby's clock; else 0.
    known_at: int
    # Changes that may have reached the store already. They are never altered, only sent again.
    sealed: Changes | None = None
    # Changes made since then. They are sealed and sent once those have been acknowledged.
    open: Changes | None = None
    # This host's share of the budget, which stays as it was when the entry began. None for all.
    share: float | None = None
    # See `anchor_of`.
    anchor: str | None = None

    @property
    def unsent(self) -> list[Changes]:
        return [changes for changes in (self.sealed, self.open) if changes is not None]


class Journal:
    """A view of the notes, for the length of one transaction."""

    def __init__(self, table: EmbeddedTable[Any]) -> None:
        self._table = table
        self.size = int(table.note(_SIZE) or 0)

    def find(self, charge: Charge) -> Entry | None:
        note = self._table.note(self._name(charge.limit, charge.who)) if self.size else None
        return None if note is None else _decode(note)

    def page(self, most: int) -> Iterator[Entry]:
        """The entries after those of the last page, starting again from the first at the end."""
        return map(_decode, self._table.scan_notes(_ENTRY, min(most, self.size)))

    def quotas(self, most: int) -> int:
        """How many entries of the next page are of quotas."""
        return sum(entry.limit.algorithm.follows_calendar for entry in self.page(most))

    def save(self, entry: Entry) -> None:
        """An entry with nothing unsent is deleted."""
        name = self._name(entry.limit, entry.who)
        self.size += bool(entry.unsent) - (self._table.note(name) is not None)
        note = json.dumps(vars(entry) | {"limit": limit_as_text(entry.limit)}, default=vars)
        self._table.put_note(name, note.encode() if entry.unsent else None)
        self._table.put_note(_SIZE, b"%d" % self.size if self.size else None)

    def _name(self, limit: Limit, who: str) -> bytes:
        """A quota's entry has the name that it had before 0.3, so that one from then is found.

        A quota that a rule imposes can have had the same name as the caller's own. The second of
        the two to need an entry then goes by its present name.
        """
        own = _ENTRY + (limit.tag + who).encode()
        if not limit.algorithm.follows_calendar or self._table.note(own):
            return own
        former = _ENTRY + (limit.former_tag + who).encode()
        note = self._table.note(former)
        is_taken = note and _decode(note).limit.stays_with_plan != limit.stays_with_plan
        return own if is_taken else former


def _decode(note: bytes) -> Entry:
    saved = json.loads(note)
    saved |= {name: saved[name] and Changes(**saved[name]) for name in ("sealed", "open")}
    return Entry(**saved | {"limit": limit_from_text(saved["limit"])})


def anchor_of(charge: Charge) -> str | None:
    """When the caller's own periods count from, if the charge says."""
    schedule = charge.schedule
    return schedule.anchor.isoformat() if schedule else None


def remembered(limit: Limit, who: str, anchor: str | None) -> Charge:
    """A budget as this host last saw it. The caller's plan or anchor may have changed since, so a
    quota's periods go as a guess, which cannot move the running one."""
    if limit.schedule is None:
        return Charge(limit, who, 0)
    schedule = limit.schedule.anchored(anchor) if anchor else limit.schedule
    return Charge(limit, who, 0, schedule=replace(schedule, id=UNKNOWN_SCHEDULE))


@lru_cache(maxsize=4096)
def limit_as_text(limit: Limit) -> str:
    saved = {each.name: getattr(limit, each.name) for each in fields(limit) if each.init}
    statuses = None if limit.refund_on is None else sorted(limit.refund_on)
    del saved["ban"], saved["stated"], saved["fair"]  # no replay needs them
    return json.dumps(saved | {"algorithm": limit.algorithm.name, "refund_on": statuses})


@lru_cache(maxsize=4096)
def limit_from_text(text: str) -> Limit:
    saved = json.loads(text)
    saved |= {
        "algorithm": ALGORITHMS[saved["algorithm"]],
        "refund_on": None if saved["refund_on"] is None else frozenset(saved["refund_on"]),
        "alert_at": tuple(saved.get("alert_at", ())),
    }
    return Limit(**saved)


def note_run(table: Table[Any], run: NewRun, now: int) -> None:
    servers = json.loads(table.note(_SERVERS) or "{}")
    known = servers.setdefault(run.server, {"run": run.run, "met_at": monotonic()})
    if known["run"] != run.run:
        # For each run that was met before, oldest first: `restart_seen_at` as it then stood.
        earlier = known.get("earlier", {}) | {known["run"]: known.get("restart_seen_at")}
        if run.run in earlier:
            # As after a failover and back. What it has reported since it started, it still has.
            known["restart_seen_at"] = earlier.pop(run.run)
        elif run.started_at > known["met_at"] - _UPTIME_ERROR_SECONDS:
            # A process that is older than this host's first contact is a replica, with the data.
            known["restart_seen_at"] = now
        known["changes"] = known.get("changes", 0) + 1
        known["run"], known["earlier"] = run.run, dict([*earlier.items()][-_MOST_EARLIER_RUNS:])
    table.put_note(_SERVERS, json.dumps(servers).encode())


class Servers(NamedTuple):
    # By server: its run, and when its last restart was noticed, on the standby's clock.
    runs: Mapping[str, str]
    restarts: Mapping[str, int]
    # How many times a server has turned out to be another run than before.
    changes: int


def servers_in(table: Table[Any]) -> Servers:
    return _read_servers(table.note(_SERVERS))


@lru_cache(maxsize=16)
def _read_servers(note: bytes | None) -> Servers:
    servers = json.loads(note or "{}").items()
    return Servers(
        {name: x["run"] for name, x in servers},
        {name: at for name, x in servers if (at := x.get("restart_seen_at")) is not None},
        sum(x.get("changes", 0) for _, x in servers),
    )
