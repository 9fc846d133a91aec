"""Starting a caller afresh, or holding them back: `reset`, `pause`, `invalidate` and bans."""

from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Final

from ..admission.engine import Engine
from ..core.address import parse_address
from ..core.caller import (
    EVERYONE,
    Caller,
    KeyCaller,
    api_key_digest,
    as_caller,
    key_name,
    secret_name,
    short_digest,
)
from ..core.errors import StoreUnavailable
from ..core.step import Charge, Op
from ..core.units import DAY, NEVER, SECOND, seconds_in
from ..fleet.ban_list import ANY_KIND, Ban, ListFull, log_ban, log_unban
from ..identity.lookups import EVERYTHING, INVALIDATE, digests_of
from ..policy.model import Limits, Policy
from ..runtime.io import IO
from ..stores.contract import StoreError
from .budgets import (
    AMBIGUOUS_ID,
    Budgets,
    Key,
    as_digest,
    budgets_of,
    in_plans,
    known_caller,
    looks_like_a_key,
    namesakes,
    owner_of_key,
    spenders,
    through_account,
)

_LONGEST_PAUSE_SECONDS: Final = 366 * DAY // SECOND
_LONGEST_BAN_SECONDS: Final = 3660 * DAY // SECOND
_LONGEST_REASON: Final = 500


async def reset(io: IO, engine: Engine, name: str, key: Key) -> None:
    budgets = budgets_of(engine, name, await through_account(io, engine, name, key))
    caller, policy = budgets.identity.caller, budgets.policy
    if budgets.values is None:
        meant = [budgets, budgets_of(engine, name, as_digest(caller, policy))]
    else:
        meant = [budgets, budgets.with_any_per(), budgets.with_any_per().as_secret()]
        if budgets.identity.who not in policy.customers:
            others = namesakes(caller.id, policy)
            found = await spenders(io, engine, others, budgets.checklist.on_any_plan)
            meant += [budgets_of(engine, name, x) for x in (others if found is None else found)]
    if not await forget(io, *meant) and policy.store.on_error != "fallback":
        raise StoreUnavailable("the store did not confirm the reset. Try again")


async def forget(io: IO, *meant: Budgets) -> bool:
    """End the pause of budgets under one name, and reset them on every plan. False if the store
    was not reached.

    Slots stay, as their requests do, and so does a budget that everyone shares.
    """
    session, name = meant[0].engine.started(), meant[0].checklist.name or ""
    paused = {who for each in meant for who in _pause_owners(each, each.checklist.on_any_plan)}
    reached = await session.pauses.end(io, name, paused)
    own = {
        (limit, who): None
        for each in meant
        for limit in each.checklist.on_any_plan
        if (who := each.who(limit.per)) != EVERYONE or who == each.identity.who
    }
    for limit, who in own:
        if not limit.algorithm.holds_slots:
            reached &= not (await session.store.step(io, Op.RESET, [Charge(limit, who)])).degraded
    return reached


async def pause(io: IO, engine: Engine, name: str, key: Key, seconds: object) -> None:
    """Pause the key's budgets, but not one that it only shares with everyone."""
    if (length := seconds_in(seconds)) is None or not 0 <= length <= _LONGEST_PAUSE_SECONDS:
        raise ValueError(
            f"seconds must be a number from 0 to {_LONGEST_PAUSE_SECONDS:,} (a year), not "
            f"{seconds!r:.40}"
        )
    budgets = budgets_of(engine, name, await through_account(io, engine, name, key))
    if (duration := round(length * SECOND)) and engine.is_enabled:
        owners = _pause_owners(budgets, budgets.checklist.limits)
        await engine.started().pauses.begin(io, name, owners, duration)


def _pause_owners(budgets: Budgets, limits: Limits) -> set[str]:
    """The names under which a pause of these budgets is kept, with those that `attempt` uses."""
    plain, secret = (
        {each.who(limit.per) for limit in limits} - {EVERYONE}
        for each in (budgets, budgets.as_secret())
    )
    return (plain or {budgets.identity.who}) | secret


async def invalidate(io: IO, engine: Engine, key: Key | None) -> bool:
    """Drop a caller's cached look-ups, or all. False if other processes have yet to be told."""
    payload = EVERYTHING
    if isinstance(key, Caller):
        payload = " ".join(digests_of(engine.policy.who(key)))
    elif key is not None:  # looking somebody up again does no harm, so it is all whom this may mean
        id = as_caller(key).id
        names = map(engine.policy.who, (Caller(id), Caller.from_user(id)))
        payload = " ".join(digests_of(*names, key_name(api_key_digest(id))))
    return await engine.started().broadcast.publish(io, INVALIDATE, payload)


async def ban(io: IO, engine: Engine, key: Key, seconds: object, reason: str | None) -> None:
    duration = ban_duration(seconds)
    if reason is not None and (not isinstance(reason, str) or len(reason) > _LONGEST_REASON):
        raise ValueError(
            f"reason must be text of at most {_LONGEST_REASON} characters, not {reason!r:.40}"
        )
    policy = engine.started_identities().policy
    caller, bans = caller_of(key, policy), engine.started().bans.list
    is_bare = False
    if type(caller) is Caller and caller is not key:
        caller, is_bare = await _owner_of_text(io, engine, caller.id, isinstance(key, str))
    elif type(caller) is Caller and not engine.identities.has_quotas:
        # Another process may have found that the id holds an API key.
        found = await spenders(io, engine, [caller, as_digest(caller, policy)], in_plans(policy))
        caller = found[0] if found else caller
    who, name = _names_of(engine, caller)
    if is_bare:
        name = ANY_KIND + name.removeprefix("id:")
    try:
        log_ban(await bans.ban(io, who, name, duration, reason or ""))
    except StoreError as error:
        raise StoreUnavailable(f"the store did not confirm the ban: {error}. Try again") from None
    except ListFull:
        raise StoreUnavailable(
            "the list of bans by hand is full; unban some, or put networks in identity.deny"
        ) from None


async def _owner_of_text(
    io: IO, engine: Engine, text: str, may_be_key: bool
) -> tuple[Caller, bool]:
    """Whose id or API key it is, and whether that is left for the app's workers to say."""
    hooks, policy = engine.hooks, engine.policy
    owner = await owner_of_key(io, engine, text) if may_be_key else None
    if owner := owner or await known_caller(io, engine, text):
        return owner, False
    found = await spenders(io, engine, namesakes(text, policy), in_plans(policy))
    if found and type(found[0]) is not Caller:
        return found[0], False
    if not found and text.startswith(("id:", "user:", "ip:", "key:")):
        raise ValueError(
            "that looks like a name from the log, and as an id it would ban nobody; pass "
            "Caller(id), Caller.from_user(id) or the bare address"
        )
    if may_be_key and hooks.lookup is None and looks_like_a_key(text):
        raise ValueError(
            "that may be an API key, which a ban would not block; pass the Caller that owns it, or "
            "Caller(id) if it is an id"
        )
    if engine.identities.has_users and (hooks.name_callers or not engine.routers):
        raise ValueError(AMBIGUOUS_ID)
    return Caller(text), not hooks.name_callers


def _names_of(engine: Engine, caller: Caller) -> tuple[str, str]:
    """The key of the caller's ban, and their name in it. Both hide an id that holds an API key."""
    identity = engine.identities.of(replace(caller, plan=None, limits=None))
    return identity.name if ":#" in identity.name else identity.who, identity.name


async def unban(io: IO, engine: Engine, key: Key) -> bool:
    """False if the caller was not banned. Their count is forgotten all the same."""
    policy = engine.started_identities().policy
    caller, bans = caller_of(key, policy), engine.started().bans.list
    callers = [caller]
    if type(caller) is Caller and caller is not key:
        owner = await owner_of_key(io, engine, caller.id) if isinstance(key, str) else None
        owner = owner or await known_caller(io, engine, caller.id)
        callers = [owner] if owner else namesakes(caller.id, policy)
    names = {name for x in callers for name in (policy.who(x), policy.who(as_digest(x, policy)))}
    try:
        await bans.load(io)
        ended = [each for each in bans.in_force() if names & {each.key, each.name}]
        if len({each.key.partition(":")[0] for each in ended}) > 1:
            raise ValueError(AMBIGUOUS_ID)
        who, name = _names_of(engine, callers[0])
        for each in [record.key for record in ended] or [who]:
            await bans.unban(io, each)
    except StoreError as error:
        raise StoreUnavailable(f"the store did not confirm the unban: {error}. Try again") from None
    if ended:
        log_unban(ended[0].shown_name)
    else:
        log_unban(secret_name(callers[0], who) if looks_like_a_key(callers[0].id) else name)
    return bool(ended)


async def bans_in_force(io: IO, engine: Engine, *, insist: bool = False) -> list[Ban]:
    """Newest first. In an outage: those that this process knows, or with `insist` a StoreError."""
    ban_list = engine.started().bans.list
    try:
        await ban_list.load(io)
    except StoreError:
        if insist:
            raise
    now = engine.clock.epoch()
    records = sorted(ban_list.in_force(), key=lambda each: (-each.changed_at, each.key))
    return [each.as_ban(now) for each in records]


def caller_of(key: Key, policy: Policy) -> Caller:
    """As with a limit's `per`, a key may spell an address or one of the policy's API keys."""
    if isinstance(key, Caller):
        return key
    caller = Caller(str(key).strip() if isinstance(key, str | IPv4Network | IPv6Network) else key)
    if not caller.id:
        raise ValueError("key is empty; give a caller's id, an address or a Caller")
    digest = api_key_digest(caller.id)
    if digest in policy.api_keys and policy.who(caller) not in policy.customers:
        return KeyCaller(short_digest(digest))
    if parse_address(caller.id):
        return Caller.from_ip(caller.id)
    network = None
    with suppress(ValueError):
        network = ip_network(caller.id, strict=False) if "/" in caller.id else None
    if network is None:
        return caller
    if network.prefixlen >= (32 if network.version == 4 else policy.identity.ipv6_prefix):
        return Caller.from_ip(str(network.network_address))
    raise ValueError(f"{network} is a network, and a ban is for one caller; use identity.deny")


def ban_duration(given: object) -> int:
    if given is None:
        return NEVER
    if (seconds := seconds_in(given)) is None or not 0 < seconds <= _LONGEST_BAN_SECONDS:
        raise ValueError(
            f"seconds must be a number above 0 and up to {_LONGEST_BAN_SECONDS:,} (ten years), or "
            f"None for a ban with no end; not {given!r:.40}"
        )
    return max(1, round(seconds * SECOND))
