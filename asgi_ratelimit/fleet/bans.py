"""Bans: who is banned, and the refusals that count towards a ban.

Theory of operation. The store keeps both in a fixed number of notes, called pages, and a caller's
name picks the page. A page holds a bounded number of entries, so no traffic can make them grow.
`ban_list.py` has the format of the bans. The counts are in format 1: each of the notes
`refusals:v1:0` to `refusals:v1:255` is a JSON object, from the key of a count to its batches.

`BanList` is this process's copy of every page of bans, so a check asks no store. Whoever changes a
page broadcasts its number, and the others read it again. A ban by hand goes to the store first. A
limit's ban holds here first, and is sent until the store has it, unless the store is memory.

`Strikes` counts refusals in this process and adds to the store's count, which is the fleet's. It
does that within the request, unless the caller or the process is flooding: those go in
batches.

Throughout:

1. A caller has one record, and each change to it has a later `changed_at` than the one before.
   Of two records the later wins, except that a limit's ban never replaces a ban in force.
2. A record outlives its ban, to choose the next duration and to stop an older one coming back.
3. Refusals are counted under the record's `changed_at`, so each ban and unban starts a new count.
4. A page has a random origin and a rising version. If a process finds that either has been lost,
   as when Redis restarts, it sends the records that it holds again.

Times are the hosts' Unix time.
"""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b, sha256
from heapq import nlargest
from typing import Final, NamedTuple, TypeAlias

from ..core.address import parse_address
from ..core.caller import NO_ADDRESS, AddressCaller, Caller, key_name, secret_name
from ..core.decision import Banned, Paused
from ..core.errors import CannotDecide
from ..core.limit import BanRule, Limit
from ..core.step import Outcome
from ..core.units import MINUTE, NEVER, SECOND
from ..identity.callers import Identities, Identity
from ..identity.guesses import TurnedAway
from ..identity.hooks import Hooks
from ..identity.lookups import Lookups
from ..identity.request import RequestView
from ..policy.checklist import Checklist
from ..policy.model import Policy
from ..runtime.cache import BoundedCache
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import IO
from ..stores.contract import Note, Notes
from .ban_list import ANY_KIND, SHADOW, BanList, Record, log_ban
from .broadcast import Broadcast
from .outbox import Outbox

_DENIED: Final = Banned(NEVER)
# Every request without an address has this name, so one of them could get all the rest banned.
_NOBODY: Final = f"ip:{NO_ADDRESS}"

# Counts are kept for so many callers who were refused once, and so many who were refused again.
_MOST_COUNTS: Final = 2500
# A caller is flooding after this many refusals with no longer gap between them.
_FLOOD_REFUSALS: Final = 20
_FLOOD_GAP: Final = SECOND // 2
# How many times a second this process's requests may wait for the store on account of bans.
_MOST_SENDS_A_SECOND: Final = 50
_MOST_PAGES_AT_A_TIME: Final = 16
_MOST_IN_A_PAGE: Final = 64
_MOST_BATCHES: Final = 32


class Bans:
    def __init__(
        self,
        notes: Notes,
        broadcast: Broadcast,
        hooks: Hooks,
        lookups: Lookups,
        policy: Policy,
        clock: Clock,
    ) -> None:
        self.list = BanList(notes, broadcast, policy, clock)
        self.strikes = Strikes(notes, broadcast, self.list, clock)
        self._hooks = hooks
        self._lookups = lookups

    async def refusal(
        self,
        io: IO,
        request: RequestView,
        identities: Identities,
        identity: Identity,
        checklist: Checklist,
    ) -> Banned | None:
        """For `identity.deny`, or a ban on the address or on anybody whose credentials it has."""
        bans, policy = self.list, identities.policy
        if is_denied(request, policy):
            return _DENIED
        if not bans.holds_state():
            return None
        # `top` may know a caller by the readable name alone.
        names = {identity.name, identity.who}
        if "key" in bans.kinds:
            names.update(key_name(sha256(key).digest()) for key in request.presented_keys())
        if "id" in bans.kinds or "user" in bans.kinds:
            for caller in await self._all_callers(io, request, identities, identity):
                names.add(who := policy.who(caller))
                if bans.has_digests:
                    names.add(secret_name(caller, who))
        records = []
        for name in names:
            if not name.startswith("ip:"):
                records.append(bans.record_of(name))
            if name.startswith("user:"):
                records.append(self._bare_ban(name, policy))
        if "ip" in bans.kinds:
            records.append(self._address_ban(request, policy, identity, checklist))
        return bans.longest(records)

    async def count_refusal(
        self, io: IO, request: RequestView, identity: Identity, outcome: Outcome
    ) -> bool:
        """Count a request towards each refusing limit's ban. False if it counts towards none."""
        counted = set()
        for verdict in () if isinstance(outcome, Paused) else outcome.verdicts:
            limit, who = verdict.charge.limit, verdict.charge.who
            if limit.ban is None or not verdict.refuses or who == _NOBODY:
                continue
            if verdict.awaits_settling:  # as when a whole office logs in at once
                continue
            if who.startswith("ip:") and request.may_be_proxy():
                continue  # everybody behind it would be banned
            # One request is one refusal, however many rates of a name it is over.
            if (count := (who, limit.name, limit.ban.period, limit.shadow)) not in counted:
                counted.add(count)
                name = identity.name if who == identity.who else who
                key = name if ":#" in name else who  # a name that is a digest hides an API key
                await self.strikes.add(io, key, name, limit, limit.ban)
        return bool(counted)

    async def flush(self, io: IO) -> None:
        await self.strikes.flush(io)
        await self.list.send(io)

    async def clear(self, io: IO) -> None:
        self.strikes.clear()
        await self.list.clear(io)

    async def _all_callers(
        self, io: IO, request: RequestView, identities: Identities, identity: Identity
    ) -> list[Caller]:
        """All whose credentials the request has. The app may act for any of them."""
        policy, callers = identities.policy, [identity.caller]
        if (user := request.user) is not None:
            callers.append(Caller.from_user(user))
        for key in request.presented_keys():
            if (digest := sha256(key).digest()) == identity.key_digest:
                continue
            if (customer := policy.api_keys.get(digest)) is not None:
                callers.append(customer)
            elif self._lookups.has_hook:
                with suppress(TurnedAway, CannotDecide):
                    if owner := await identities.of_key(io, key, request, self._lookups):
                        callers.append(owner.caller)
        return callers

    def _bare_ban(self, user: str, policy: Policy) -> Record | None:
        """A ban on a bare id is on the user of that id, in an app that has no other such caller."""
        who = "id:" + user.removeprefix("user:")
        if self._hooks.name_callers or who in policy.customers:
            return None
        record = self.list.record_of(who)
        return record if record is not None and record.name.startswith(ANY_KIND) else None

    def _address_ban(
        self, request: RequestView, policy: Policy, identity: Identity, checklist: Checklist
    ) -> Record | None:
        """A limit's ban on an address spares the others there who say who they are."""
        record = self.list.record_of(policy.who(request.client_address().caller))
        if record is None or not record.limit_name:
            return record
        if request.may_be_proxy():
            return None
        is_anonymous = type(identity.caller) is AddressCaller and not checklist.awaits_caller
        is_under_limit = any(limit.name == record.limit_name for limit in checklist.limits)
        return record if is_anonymous or is_under_limit else None


def lasting_until(ban: Banned, refusal: Outcome) -> Outcome:
    """The refusal that began a ban, with waits that include it."""
    verdicts = [
        replace(x, wait=min(NEVER, x.wait + ban.wait - x.retry_after))
        if x.refuses and x.retry_after < ban.wait
        else x
        for x in refusal.verdicts
    ]
    return replace(refusal, verdicts=verdicts)


def is_denied(request: RequestView, policy: Policy) -> bool:
    if (deny := policy.identity.deny) is None:
        return False
    client = request.client_address()
    if client.number is not None:
        return deny.holds(client.number)
    # A forwarded header takes away the number, and must not let a client out of the list.
    address = parse_address(client.text or "")
    return address is not None and deny.holds(address.number)


class Batch(NamedTuple):
    # When these refusals stop counting.
    expires_at: int
    refusals: int


Batches: TypeAlias = list[Batch]


def _total(batches: Batches) -> int:
    return sum([batch.refusals for batch in batches])


def _combined(batches: Iterable[Batch], now: int) -> Batches:
    """The batches that still count, in order of expiry.

    While there are too many, the two that are closest in time become one, with the earlier expiry.
    """
    live = sorted([batch for batch in batches if batch.expires_at > now])
    while len(live) > _MOST_BATCHES:
        at = min(range(len(live) - 1), key=lambda n: live[n + 1].expires_at - live[n].expires_at)
        live[at : at + 2] = [Batch(live[at].expires_at, _total(live[at : at + 2]))]
    return live


def _read_page(text: str) -> dict[str, Batches]:
    """What the limiter could not have written is read as no counts."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        page = json.loads(text)
        return {key: [Batch(int(at), int(n)) for at, n in rows] for key, rows in page.items()}
    return {}


def _with_added(text: str, added: Mapping[str, Batches], now: int) -> Note:
    """A full page keeps the highest counts in one half, and the newest of the rest in the other."""
    page = _read_page(text)
    for key, batches in added.items():
        page[key] = page.pop(key, []) + batches
    page = {key: live for key, batches in page.items() if (live := _combined(batches, now))}
    if (excess := len(page) - _MOST_IN_A_PAGE) > 0:
        highest = set(sorted(page, key=lambda key: _total(page[key]))[-_MOST_IN_A_PAGE // 2 :])
        for key in [key for key in page if key not in highest][:excess]:
            del page[key]
    last = max((batch.expires_at for each in page.values() for batch in each), default=now)
    return Note(json.dumps(page, separators=(",", ":")), last - now + MINUTE)


@dataclass(slots=True, eq=False)
class _Count:
    key: str
    # The caller's readable name.
    name: str
    limit_name: str
    rule: BanRule
    # The key of the caller's record, and its `changed_at` when this count began.
    record_key: str
    since: int
    # All the refusals that this process knows of.
    known: Batches = field(default_factory=list)
    last_refused_at: int = 0
    in_a_row: int = 0

    @property
    def nearness(self) -> float:
        """1 when a ban is due."""
        return _total(self.known) / self.rule.refusals


# The refusals of one page that the store has yet to be told of.
_Unsent: TypeAlias = dict[_Count, Batches]


class Strikes:
    def __init__(self, notes: Notes, broadcast: Broadcast, bans: BanList, clock: Clock) -> None:
        # Is told of each ban that this process makes. A dry run puts its own in place of the log.
        self.report: Callable[[Record], None] = log_ban
        self._notes = notes
        self._broadcast = broadcast
        self._bans = bans
        self._clock = clock
        self._lock = threading.Lock()
        # Least recent first. They are apart so that new addresses cannot push a repeater out.
        self._once: BoundedCache[str, _Count] = BoundedCache(_MOST_COUNTS)
        self._repeated: BoundedCache[str, _Count] = BoundedCache(_MOST_COUNTS)
        self._outbox: Outbox[str, _Unsent] = Outbox(self._merge, self._send, broadcast.feature)
        self._this_second, self._sends = Stopwatch(clock), 0

    async def add(self, io: IO, who: str, name: str, limit: Limit, rule: BanRule) -> None:
        """Count one refusal, and ban the caller if that is due."""
        now, record_key = self._clock.epoch(), SHADOW + who if limit.shadow else who
        record = self._bans.record_of(record_key)
        if record is not None and record.ends_at > now:
            return
        since = 0 if record is None else record.changed_at
        text = f"{record_key}\n{limit.name}\n{rule.period}\n{since}"
        key = blake2b(text.encode("utf-8", "replace"), digest_size=8).hexdigest()
        page, batch = f"refusals:v1:{int(key[:2], 16)}", Batch(now + rule.period, 1)
        with self._lock:
            count = self._take(key) or _Count(key, name, limit.name, rule, record_key, since)
            (self._repeated if count.known else self._once).put(key, count)
            count.rule = rule  # the policy may have been reloaded
            count.known = _combined([*count.known, batch], now)
            count.in_a_row = count.in_a_row + 1 if now - count.last_refused_at < _FLOOD_GAP else 1
            count.last_refused_at = now
        is_shared = self._broadcast.is_shared
        if is_shared:
            self._outbox.add(page, {count: [batch]})
        if is_shared and count.nearness < 1:
            if count.in_a_row <= _FLOOD_REFUSALS and self._may_send():
                await io.shielded(self._outbox.send(io, page))
        elif (ban := self._ban_if_due(count)) is not None:
            await io.shielded(self._confirm(io, ban))

    def clear(self) -> None:
        with self._lock:
            self._once.clear()
            self._repeated.clear()
        self._outbox.drop()

    async def flush(self, io: IO) -> None:
        """Send some pages' worth. Those who are closest to a ban go first."""
        pages = self._outbox.unsent()
        nearest = nlargest(
            _MOST_PAGES_AT_A_TIME, pages, key=lambda name: max(x.nearness for x in pages[name])
        )
        for name in nearest:
            if not await self._outbox.send(io, name):
                return

    def _take(self, key: str) -> _Count | None:
        return self._once.pop(key, None) or self._repeated.pop(key, None)

    def _merge(self, earlier: _Unsent, later: _Unsent) -> _Unsent:
        """The store would keep no more than a page of them."""
        now, merged = self._clock.epoch(), dict(earlier)
        for count, batches in later.items():
            merged[count] = _combined(merged.pop(count, []) + batches, now)
        while len(merged) > _MOST_IN_A_PAGE:
            del merged[min(merged, key=lambda count: count.nearness)]
        return merged

    def _may_send(self) -> bool:
        if self._this_second.elapsed() >= SECOND:
            self._this_second, self._sends = Stopwatch(self._clock), 0
        self._sends += 1
        return self._sends <= _MOST_SENDS_A_SECOND and not self._broadcast.feature.blocks_calls

    async def _send(self, io: IO, name: str, unsent: _Unsent) -> None:
        now, added = self._clock.epoch(), {count.key: its for count, its in unsent.items()}
        page = _read_page(await self._notes.update(io, name, lambda x: _with_added(x, added, now)))
        since_sent = self._outbox.unsent().get(name, {})
        for count in unsent:
            with self._lock:
                fleets = _combined(page.get(count.key, []) + since_sent.get(count, []), now)
                count.known = max(fleets, _combined(count.known, now), key=_total)
            if (ban := self._ban_if_due(count)) is not None:
                await self._confirm(io, ban)

    def _ban_if_due(self, count: _Count) -> Record | None:
        if count.nearness < 1:
            return None
        with self._lock:
            self._take(count.key)
        return self._bans.impose(
            count.record_key, count.name, count.limit_name, count.rule, count.since
        )

    async def _confirm(self, io: IO, ban: Record) -> None:
        """Send a new ban, and report it unless another process turns out to have been first."""
        if self._may_send():
            await self._bans.send(io, ban.key)
        if self._bans.record_of(ban.key) in (ban, None):
            self.report(ban)
