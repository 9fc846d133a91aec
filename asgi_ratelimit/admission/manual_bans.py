"""`limiter.ban`, `unban` and `bans`."""

from contextlib import suppress
from ipaddress import ip_network
from numbers import Real
from typing import Final

from ..core.address import parse_address
from ..core.ban import Ban
from ..core.caller import Caller, KeyCaller, api_key_digest, short_digest
from ..core.errors import StoreUnavailable
from ..core.readable import readable_name
from ..core.units import DAY, NEVER, SECOND
from ..engine.bans.audit import log_ban, log_unban
from ..engine.bans.ban_list import ListFull
from ..engine.engine import Engine
from ..policy.model import Policy
from ..runtime.io import IO
from ..stores.contract import StoreError
from .direct import Key

_MOST_SECONDS: Final = 3660 * DAY // SECOND
_LONGEST_REASON: Final = 500


async def ban(io: IO, engine: Engine, key: Key, seconds: float | None, reason: str | None) -> None:
    duration = duration_of(seconds)
    if reason is not None and (not isinstance(reason, str) or len(reason) > _LONGEST_REASON):
        raise ValueError(
            f"reason must be text of at most {_LONGEST_REASON} characters, not {reason!r:.40}"
        )
    policy = engine.started_identities().policy
    caller, bans = caller_of(key, policy), engine.started().bans
    who = policy.who(caller)
    try:
        log_ban(await bans.ban(io, who, readable_name(caller, who), duration, reason or ""))
    except StoreError as error:
        raise StoreUnavailable(f"the store did not confirm the ban: {error}. Try again") from None
    except ListFull:
        raise StoreUnavailable(
            "the list of bans by hand is full; unban some, or put networks in identity.deny"
        ) from None


async def unban(io: IO, engine: Engine, key: Key) -> bool:
    """False if the caller was not banned. Their count is forgotten all the same."""
    policy = engine.started_identities().policy
    caller, bans = caller_of(key, policy), engine.started().bans
    who = policy.who(caller)
    try:
        await bans.load(io)
        # An id that holds an API key is listed as a digest, which is not its stored name.
        ended = next((each for each in bans.in_force() if who in (each.key, each.name)), None)
        await bans.unban(io, ended.key if ended else who)
    except StoreError as error:
        raise StoreUnavailable(f"the store did not confirm the unban: {error}. Try again") from None
    log_unban(ended.name if ended else readable_name(caller, who))
    return ended is not None


async def bans(io: IO, engine: Engine, *, insist: bool = False) -> list[Ban]:
    """Newest first. In an outage: those that this process knows, or with `insist` a StoreError."""
    ban_list = engine.started().bans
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
    caller = Caller(key)
    if not caller.id.strip():
        raise ValueError("key is empty; give a caller's id, an address or a Caller")
    digest = api_key_digest(caller.id.strip())
    if digest in policy.api_keys and policy.who(caller) not in policy.customers:
        return KeyCaller(short_digest(digest))
    if parse_address(caller.id):
        return Caller.from_ip(caller.id)
    network = None
    with suppress(ValueError):
        network = ip_network(caller.id.strip(), strict=False) if "/" in caller.id else None
    if network is None:
        return caller
    if network.prefixlen >= (32 if network.version == 4 else policy.identity.ipv6_prefix):
        return Caller.from_ip(str(network.network_address))
    raise ValueError(f"{network} is a network, and a ban is for one caller; use identity.deny")


def duration_of(seconds: float | None) -> int:
    if seconds is None:
        return NEVER
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or not 0 < seconds <= _MOST_SECONDS
    ):
        raise ValueError(
            f"seconds must be a number above 0 and up to {_MOST_SECONDS:,} (ten years), or None "
            f"for a ban with no end; not {seconds!r:.40}"
        )
    return max(1, round(seconds * SECOND))
