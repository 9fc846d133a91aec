"""Whose budgets a direct call means by its name and its key.

Customers, signed-in users and addresses have separate budgets, and only the program's hooks know a
customer's plan and attributes. So a bare id, such as `881`, is given to `account`. Without that
hook, it is whoever of that id the policy lists or the store has spending for. Where that leaves
doubt, the call raises.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, TypeAlias
from uuid import UUID

from ..admission.demand import attribute_of, owner_from_caller, owner_from_value
from ..admission.engine import Engine
from ..core.address import parse_address
from ..core.caller import (
    EVERYONE,
    AddressCaller,
    Caller,
    DigestCaller,
    KeyCaller,
    UserCaller,
    api_key_digest,
    as_caller,
    hashed,
    key_name,
    key_safe,
    secret_name,
    short_digest,
)
from ..core.errors import ConfigError
from ..core.limit import PER_ALL, PER_CALLER, Limit
from ..core.step import NOTHING_COUNTED, Charge, Op, Outcome, Placeholder, Verdict
from ..identity.callers import Identity
from ..policy.checklist import Checklist, LimitSet
from ..policy.model import Limits, Policy
from ..runtime.io import IO

Key: TypeAlias = str | int | UUID | Caller


@dataclass(slots=True)
class Budgets:
    engine: Engine
    policy: Policy
    identity: Identity
    checklist: Checklist
    # By `per`: the text that stands in for what a request would give. None for a whole Caller.
    values: Mapping[str, str] | None = None
    # Whether that text is whatever a client typed, which may be a password.
    is_secret: bool = False

    def who(self, per: str) -> str:
        """The name of the budget's owner."""
        identity, text = self.identity, self.values.get(per) if self.values else None
        if text is None:
            return owner_from_caller(per, identity)
        if per in (PER_CALLER, PER_ALL):
            return identity.who
        if per == "ip":
            return self.policy.who(Caller.from_ip(text)) if parse_address(text) else identity.who
        if per == "api_key":
            return key_name(api_key_digest(text))
        if per.startswith("caller."):
            return "attr:" + (hashed if self.is_secret else key_safe)(text)
        return owner_from_value(text)

    def charges(self, limits: Iterable[Limit]) -> list[Charge]:
        """Of 1 against each, as for looking at them. Raises CannotDecide."""
        schedule_for = self.engine.anchors.schedule
        return [Charge(x, self.who(x.per), schedule=schedule_for(x, self.identity)) for x in limits]

    async def peek(self, io: IO, limits: Limits = ()) -> Outcome:
        """Whether a cost of 1 would pass. By default slots count only if there is nothing else."""
        limits = limits or self.checklist.charged or self.checklist.limits
        if not limits or not self.engine.is_enabled:
            return NOTHING_COUNTED
        session, charges = self.engine.started(), self.charges(limits)
        paused = await session.pauses.refusal(io, self.identity, self.checklist, charges)
        outcome = paused or await session.store.step(io, Op.PEEK, charges)
        for limit in limits:
            if not session.backend.can_peek(limit):
                raise ConfigError(
                    f"{limit.name!r} uses HotKV's GCRA.LIMIT, which has no peek; set "
                    "refundable = true on it, to run it as a script"
                )
        return outcome

    def for_usage(self) -> list[Charge]:
        """Against the plan, and those of the named limits that are the caller's."""
        limits = self.checklist.limits
        return self.charges(x for x in limits if x.in_plan or self.caller_decides(x.per))

    def caller_decides(self, per: str) -> bool:
        """Whether the caller alone says whose budget `per` means. A shared one is nobody's."""
        identity, caller = self.identity, self.identity.caller
        return (
            per == PER_CALLER
            or attribute_of(per, identity) is not None
            or (per == PER_ALL and identity.who == EVERYONE)
            or (per == "ip" and isinstance(caller, AddressCaller))
            or (per == "api_key" and (isinstance(caller, KeyCaller) or bool(identity.key_digest)))
        )

    def name_to_log(self) -> str | None:
        """None for a bare key, which may be an API key or a client's own text."""
        identity, policy = self.identity, self.policy
        if identity.who in policy.customers:
            return identity.name
        if self.values is not None:
            address = self.values.get("ip")
            return self.who("ip") if address and parse_address(address) else None
        return None if api_key_digest(identity.caller.id) in policy.api_keys else identity.name

    def as_secret(self) -> "Budgets":
        """Under names that do not show the key, unless it is `all` or a customer's id."""
        identity = self.identity
        if self.values is None or identity.who == EVERYONE or identity.who in self.policy.customers:
            return self
        name = secret_name(identity.caller, identity.who)
        return replace(self, identity=replace(identity, who=name, name=name), is_secret=True)

    def with_any_per(self) -> "Budgets":
        """With the caller's id taken as the value of whatever `per` the limits have."""
        pers = (limit.per for limit in self.checklist.on_any_plan)
        return replace(self, values=dict.fromkeys(pers, self.identity.caller.id))

    def of_each_key(self) -> list["Budgets"]:
        """For each of a customer's API keys in the policy, unless the identity names one key."""
        identity, policy = self.identity, self.policy
        if identity.key_digest is not None or identity.who not in policy.customers:
            return []
        return [
            replace(self, identity=replace(identity, key_digest=digest), values=None)
            for digest, owner in policy.api_keys.items()
            if owner.id == identity.caller.id
        ]


def budgets_of(
    engine: Engine, name: str, key: Key, *, has_end: bool = False, identity: Identity | None = None
) -> Budgets:
    """Under the plan or named limit `name`. Slots are charged only for work that `has_end`.

    `identity` is the key's, where more is known of the caller than the key says.
    """
    identities = engine.started_identities()
    policy = identities.policy
    limit_set = engine.limit_set(policy, name, has_end)
    identity = identity or identities.of(as_caller(key))
    caller, plan = identity.caller, identity.plan
    # Under the name of a plan that a rule imposes, a call means the budgets that the rule charges.
    # But a caller whose plan nobody has given is taken to be on it, if callers are put on it.
    if name in policy.imposed and name not in policy.only_imposed:
        is_known = caller.plan or type(caller) is not Caller or identity.who in policy.customers
        plan = plan if is_known else name
    checklist = limit_set.checklist(plan, identity.own)
    values = None
    if type(caller) is Caller and not isinstance(key, Caller):
        pers = {limit.per for limit in checklist.limits}
        if len(pers) > 1:  # the key is a caller's id too, so what follows from that needs no value
            pers = {per for per in pers if per != PER_ALL and not per.startswith("caller.")}
        values = dict.fromkeys(pers, caller.id)
    return Budgets(engine, policy, identity, checklist, values)


def all_budgets(
    engine: Engine, identity: Identity, names: Collection[str], values: Mapping[str, str] | None
) -> Budgets:
    """Under the caller's plan and these named limits at once."""
    policy = engine.policy
    limit_set = LimitSet(policy, tuple(x for name, x in policy.limits.items() if name in names))
    checklist = limit_set.checklist(identity.plan, identity.own)
    return Budgets(engine, policy, identity, checklist, values)


# Long, and not a number, an email address or an identity provider's `provider|id`.
looks_like_a_key: Final = re.compile(r"(?![0-9]+$)[^@|]{12,}").fullmatch

# No message repeats the id, which may be an API key.
_NO_ACCOUNT: Final = "account found nobody with that id; check it, or pass a Caller"
AMBIGUOUS_ID: Final = (
    "that id may be a customer's or a signed-in user's; pass Caller(id) or Caller.from_user(id), "
    "or give Limiter an account hook"
)
NEEDS_CALLER: Final = (
    "a bare id does not give {}; pass the whole Caller, such as Caller(id, plan, attrs) or "
    "Caller.from_user(id), or give Limiter an account hook"
)


async def known_caller(io: IO, engine: Engine, key: Key) -> Caller | None:
    """The caller meant, if the key, `account` or the policy says who that is."""
    caller, policy = as_caller(key), engine.started_identities().policy
    if caller is key or type(caller) is not Caller:
        return caller
    listed = policy.customers.get(policy.who(caller))
    if listed is None and (owner := policy.api_keys.get(api_key_digest(caller.id.strip()))):
        return owner
    if engine.hooks.account is None:
        return listed
    session = engine.started()
    await session.hear_invalidations(io)
    if found := await session.lookups.account_of(io, caller.id, policy) or listed:
        return found
    if policy.who(caller) == EVERYONE:  # the key of a shared budget, and `throttle`'s default
        return None
    if parse_address(caller.id):
        return Caller.from_ip(caller.id)
    raise ValueError(_NO_ACCOUNT)


async def owner_of_key(io: IO, engine: Engine, text: str) -> Caller | None:
    """For text that may be an API key and not an id: its owner, if `lookup` knows it."""
    if engine.policy.who(Caller(text)) in engine.policy.customers:
        return None
    if owner := await engine.started().lookups.owner_of(io, text):
        engine.identities.note_keys(owner, [text])
    return owner


async def through_account(io: IO, engine: Engine, name: str, key: Key) -> Key:
    """For a call under `name`. Under a plan's, a bare id is one that `account` knows."""
    if engine.hooks.account is None or name not in engine.policy.plans:
        return key
    if key_is_a_value(engine.policy.plans[name]):
        return key
    return await known_caller(io, engine, key) or key


def key_is_a_value(limits: Sequence[Limit]) -> bool:
    """Whether the key for these limits is no caller, but such as an address or a header's value."""
    return bool(limits) and not any(limit.per.startswith(PER_CALLER) for limit in limits)


def as_digest(caller: Caller, policy: Policy) -> Caller:
    """The caller under the name that is stored where their id may be a secret."""
    return DigestCaller(
        secret_name(caller, policy.who(caller)), caller.plan, caller.attrs, caller.limits
    )


def namesakes(id: str, policy: Policy) -> list[Caller]:
    """All whom a bare id may mean, the plain id first."""
    callers = [Caller(id), as_digest(Caller(id), policy), Caller.from_user(id)]
    if parse_address(id):
        callers.append(Caller.from_ip(id))
    if plan := policy.identity.api_key_plan:
        callers.append(KeyCaller(short_digest(api_key_digest(id)), plan))
    by_name = {policy.who(each): each for each in reversed(callers)}
    return [each for each in callers if by_name[policy.who(each)] is each]


def in_plans(policy: Policy, *, with_imposed: bool = True) -> list[Limit]:
    """One limit for each budget of any plan, or only of those that callers are put on."""
    plans = [
        x for name, x in policy.plans.items() if with_imposed or name not in policy.only_imposed
    ]
    plans += policy.imposed.values() if with_imposed else ()
    return list({x.budget: x for limits in plans for x in limits}.values())


async def spenders(
    io: IO, engine: Engine, callers: Sequence[Caller], limits: Iterable[Limit]
) -> list[Caller] | None:
    """Those who have spent or been granted anything. None if the store cannot say."""
    if not (charges := charges_for_each(callers, limits, engine.policy)):
        return []
    verdicts = (await engine.started().store.step(io, Op.PEEK, charges)).verdicts
    return with_spending(callers, verdicts, engine.policy) if verdicts else None


def charges_for_each(
    callers: Sequence[Caller], limits: Iterable[Limit], policy: Policy
) -> list[Charge]:
    own = [limit for limit in limits if limit.per == PER_CALLER]
    return [Charge(limit, policy.who(caller)) for caller in callers for limit in own]


def with_spending(
    callers: Sequence[Caller], verdicts: Iterable[Verdict], policy: Policy
) -> list[Caller]:
    """Raises ValueError if a signed-in user and somebody else of the same id both have some."""
    names = {verdict.charge.who for verdict in verdicts if is_in_use(verdict)}
    found = [caller for caller in callers if policy.who(caller) in names]
    if len(found) > 1 and any(type(caller) is UserCaller for caller in found):
        raise ValueError(AMBIGUOUS_ID)
    return found


def is_in_use(verdict: Verdict) -> bool:
    is_changed = verdict.used > 0 or verdict.size != verdict.charge.limit.capacity
    return is_changed and not isinstance(verdict, Placeholder)
