"""A policy as the request path uses it: checked, compiled and never changed again.

Its classes have only the methods that are used, since each one that `dataclass` writes slows the
import.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Final

from ..core.address import Networks
from ..core.caller import Caller, stored_name
from ..core.errors import ConfigError, suggest
from ..core.limit import PER_CALLER, Limit
from ..core.meter import WHOLE_SHARE
from ..core.periods import WEEK
from ..core.units import BUILT_IN_UNITS, checked_amount
from ..runtime.cache import BoundedCache
from ..runtime.log import Log
from ..runtime.places import App
from .routes import RuleTable
from .store_url import StoreURL

Limits = tuple[Limit, ...]

UNKNOWN_LIMIT: Final = "identity.unknown_limit"
# How each `per` begins whose budgets are spent by callers with one anchor.
PER_ONE_ANCHOR: Final = (PER_CALLER, "api_key")
# The keys of a quota that are in its unit.
QUOTA_AMOUNTS: Final = frozenset({"overage", "rollover"})
# Of one caller's own limits.
_MOST_CHECKLISTS: Final = 32


def name_meant(text: str, names: Collection[str]) -> str | None:
    """`text` if it is one of `names`, or else the only one that differs just in case and spaces."""
    if text in names:
        return text
    wanted = text.casefold().split()
    alike = [name for name in names if name.casefold().split() == wanted]
    return alike[0] if len(alike) == 1 else None


def with_stated(quota: Limit, stated: Mapping[str, Any]) -> Limit:
    """The quota with these fields. Overage and rollover are stated as a number and a share, so
    that a quota of another size can inherit them."""
    values = dict(stated)
    for key in values.keys() & QUOTA_AMOUNTS:
        number, share = values[key]
        values[key] = number + quota.count * share // WHOLE_SHARE
    return replace(quota, stated=stated, **values) if stated else quota


def inheriting(own: Limits, replaced: Iterable[Limit]) -> Limits:
    """Each of a customer's quotas takes the keys that it does not state from the one that it
    replaces. They pair off, the most alike first, so that an added cap takes no overage."""

    def difference(pair: tuple[Limit, Limit]) -> tuple[int, ...]:
        new, old = pair
        gap = abs(new.period - old.period)
        return not counts_alike(new, old), gap, new.budget != old.budget, new.per != old.per

    models: dict[Limit, Limit] = {}
    for new, old in sorted(product(quotas_in(own), quotas_in(replaced)), key=difference):
        if new not in models and old not in models.values():
            models[new] = old
    return tuple(_heir(limit, models[limit]) if limit in models else limit for limit in own)


def _heir(quota: Limit, model: Limit) -> Limit:
    unsuitable = set() if counts_alike(quota, model) else set(QUOTA_AMOUNTS)
    if not quota.per.startswith(PER_ONE_ANCHOR):
        unsuitable.add("anchor")
    inherited = {key: value for key, value in model.stated.items() if key not in unsuitable}
    return with_stated(quota, {**inherited, **quota.stated})


def quotas_in(limits: Iterable[Limit]) -> list[Limit]:
    return [limit for limit in limits if limit.algorithm.follows_calendar]


def counts_alike(one: Limit, other: Limit) -> bool:
    """Cost and requests are one unit here, since which is the default depends on the place."""
    return one.unit == other.unit or {one.unit, other.unit} == BUILT_IN_UNITS


@dataclass(slots=True, eq=False, repr=False)
class NamedLimit:
    """The limits under one name, which some plans may have others in place of."""

    usual: Limits
    by_plan: Mapping[str, Limits] = field(default_factory=dict)

    def on_plan(self, plan: str | None) -> Limits:
        return self.by_plan.get(plan or "", self.usual)

    def variants(self) -> Iterator[Limit]:
        for limits in (self.usual, *self.by_plan.values()):
            yield from limits

    def map(self, change: Callable[[Limits], Limits]) -> "NamedLimit":
        return NamedLimit(change(self.usual), {plan: change(x) for plan, x in self.by_plan.items()})


@dataclass(slots=True, eq=False, repr=False)
class Override:
    """A customer's own limits. They take the plan's name, and so carry on from its budgets."""

    plan: str | None
    limits: Limits
    _by_plan: dict[str, Limits] = field(default_factory=dict)

    def replaces(self, plan: str | None) -> bool:
        return self.plan in (plan, None)

    def named(self, plan: str, replaced: Limits) -> Limits:
        if plan not in self._by_plan:
            # One that is for any plan could inherit nothing when it was compiled.
            limits = self.limits if self.plan else inheriting(self.limits, replaced)
            self._by_plan[plan] = tuple(replace(limit, name=plan) for limit in limits)
        return self._by_plan[plan]


@dataclass(slots=True, eq=False, repr=False)
class OwnLimits:
    """What a caller has in place of the policy's limits."""

    # From `Caller.limits`, by the name of a plan or named limit. These beat the override.
    by_name: Mapping[str, NamedLimit]
    override: Override | None = None
    # What is wrong with the caller's limits, by the name that each was for, or under "" if it
    # concerns them all.
    problems: Mapping[str, str] = field(default_factory=dict)
    # Where `LimitSet` keeps what it has worked out from them, so that it is dropped with them.
    checklists: BoundedCache[Hashable, Any] = field(
        default_factory=lambda: BoundedCache(_MOST_CHECKLISTS), init=False
    )


@dataclass(slots=True, eq=False, repr=False)
class IdentityRules:
    """The `[identity]` table."""

    # (kind, name), where kind is "header", "bearer", "query" or "cookie"
    key_sources: tuple[tuple[str, bytes], ...]
    api_key_plan: str | None
    user_plan: str | None
    # Whether the policy itself sets `user_plan`, which is otherwise the default plan.
    has_user_plan: bool
    trusted_proxies: Networks
    trusts_unix: bool
    # Whether those two come from `Limiter(trusted_proxies=...)`, and not from the policy.
    has_programs_proxies: bool
    forwarded_header: bytes
    ipv6_prefix: int
    allow: Networks | None
    deny: Networks | None
    # The same networks, as the policy spells them.
    deny_texts: tuple[str, ...]
    lookup_ttl: int
    lookup_timeout: int
    unknown_limit: Limits


Credentials = Callable[[], tuple[str | None, str]]


@dataclass(slots=True, repr=False)
class StoreSettings:
    """All that a store is opened with. A reload does not change it."""

    url: StoreURL
    prefix: str
    timeout: int
    on_error: str
    # None leaves it to the hosts.
    fallback_share: float | None
    max_keys: int
    # The limiter's `store_credentials`, which no policy file sets.
    credentials: Credentials | None = field(default=None, compare=False)
    # Whose folder holds the default store and the fallback. With None, they are in memory.
    app: App | None = None


@dataclass(eq=False, repr=False)
class Overrides:
    """What the program sets besides its policy, or in place of the policy's own settings."""

    store: str | None = None
    prefix: str | None = None
    trusted_proxies: object = None
    credentials: Credentials | None = None
    app: App | None = None

    def __post_init__(self) -> None:
        # As from `os.environ.get("STORE", "")`, which must not switch off the policy's store.
        if self.store is not None and not self.store.strip():
            self.store = None
        if isinstance(self.trusted_proxies, Iterator):  # each reload reads it again
            self.trusted_proxies = list(self.trusted_proxies)


@dataclass(slots=True, eq=False, repr=False)
class Policy:
    """A reload makes a new one."""

    # The file's name, or "policy" for one given in code.
    source: str
    store: StoreSettings
    identity: IdentityRules
    plans: Mapping[str, Limits]
    # None only in a policy with no plans, which has named limits alone.
    default_plan: str | None
    limits: Mapping[str, NamedLimit]
    # The same as they were written, since a caller's own limits inherit their settings.
    limit_sources: Mapping[str, Any]
    rules: RuleTable
    # These two are by each customer's stored name.
    customers: Mapping[str, Caller]
    overrides: Mapping[str, Override]
    # By the SHA-256 of the key.
    api_keys: Mapping[bytes, Caller]
    custom_units: frozenset[str]
    sends_x_ratelimit: bool
    # Which draft of the IETF's headers to send: 10, 12, or 0 for none.
    ietf_draft: int
    reset_as_epoch: bool
    enabled: bool
    shadow: bool
    reload: bool
    max_waiters: int
    # The plans that rules name, as they are for a caller who is on another plan.
    imposed: Mapping[str, Limits] = field(init=False)
    # Of those, the ones that the policy puts no caller on, although a hook may.
    only_imposed: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        names = {rule.plan for _, rule in self.rules.patterns if rule.plan in self.plans}
        # Where several plans had one budget, nothing says which of them it was spent under.
        plans_with = Counter(x.budget for limits in self.plans.values() for x in limits)
        self.imposed = {
            name: tuple(x.kept_with_plan(takes_over=plans_with[x.budget] == 1) for x in limits)
            for name, limits in self.plans.items()
            if name in names
        }
        given = {self.default_plan, self.identity.user_plan, self.identity.api_key_plan}
        given.update(customer.plan for customer in self.customers.values())
        self.only_imposed = frozenset(self.imposed.keys() - given)

    def who(self, caller: Caller) -> str:
        return stored_name(caller, self.identity.ipv6_prefix)

    def plan_named(self, text: str) -> str | None:
        """The plan that a hook means, whatever its case and spaces."""
        return name_meant(text, self.plans)

    def overridden(self, plan: str, override: Override | None) -> Limits:
        """The plan's limits for a customer who may have an override."""
        limits = self.plans[plan]
        return override.named(plan, limits) if override and override.replaces(plan) else limits

    def all_limits(self) -> Iterator[Limit]:
        """Of the plans, the named limits and the customers' overrides."""
        for limits in self.plans.values():
            yield from limits
        for named in self.limits.values():
            yield from named.variants()
        for override in self.overrides.values():
            yield from override.limits

    def limits_named(self, name: str, *, with_overrides: bool = True) -> list[Limit]:
        """One limit for each budget under a plan's or a named limit's name."""
        if name in self.limits:
            found = list(self.limits[name].variants())
        elif not with_overrides:
            found = list(self.plans[name])
        else:
            overrides = (None, *self.overrides.values())
            found = [limit for each in overrides for limit in self.overridden(name, each)]
        budgets: dict[str, Limit] = {}
        for limit in found:
            budgets.setdefault(limit.budget, limit)
        return list(budgets.values())


# What is wrong with the name of a plan, a limit, a unit or a parameter.


def unknown_named_limit(name: str, limits: Collection[str], plans: Collection[str]) -> str:
    if name in plans:
        return f"{name!r} is a plan, not a named limit; define one under [limits]"
    if name[:1].isdigit() and "/" in name:
        return f"{name!r:.60} is a rate, not a name; give it one under [limits], and use that here"
    return f"unknown named limit {name!r:.60}; {suggest(name, limits)}"


def unknown_unit(unit: str, units: Collection[str]) -> str:
    fix = suggest(unit, units) if units else f"add a limit with unit = {unit!r:.60}"
    return f"no limit uses the unit {unit!r:.60}; {fix}"


def missing_parameter(limit: NamedLimit, parameters: Collection[str]) -> str | None:
    """What is wrong if the limit is counted by a path parameter that the route lacks."""
    for variant in limit.variants():
        kind, _, name = variant.per.partition(":")
        if kind == "path" and name not in parameters:
            return f"{variant.name!r} is counted per {variant.per}, but the path has no {{{name}}}"
    return None


def check_name(policy: Policy, name: str) -> None:
    if name in policy.plans or name in policy.limits:
        return
    if name == UNKNOWN_LIMIT:
        raise ConfigError(
            f"{name} is kept by each server for itself, so it cannot be reached by name; it "
            "refills within its period, and a higher one takes effect at a reload"
        )
    fix = suggest(str(name), [*policy.plans, *policy.limits])
    raise ConfigError(f"{policy.source}: no plan or named limit is called {name!r:.60}; {fix}")


def checked_units(
    units: Mapping[str, Any], policy: Policy, *, may_be_own: bool = False
) -> dict[str, int]:
    """With `may_be_own`, a unit that the policy lacks may be one of a caller's own limits."""
    for unit in units:
        if unit in BUILT_IN_UNITS:
            raise ConfigError(f"{unit!r} is not a unit of your own; give the cost as a number")
        if unit not in policy.custom_units and not may_be_own:
            raise ConfigError(unknown_unit(unit, policy.custom_units))
    return {unit: checked_amount(amount, unit) for unit, amount in units.items()}


def warn_of_unknown_units(units: Iterable[str], policy: Policy, limits: Limits, log: Log) -> None:
    """For units that passed as `may_be_own`, if the `limits` in force do not count them either."""
    for unit in units:
        is_known = unit in policy.custom_units or unit in BUILT_IN_UNITS
        if not is_known and all(limit.unit != unit for limit in limits):
            problem = unknown_unit(unit, policy.custom_units)
            log.sparingly("unknown unit", logging.WARNING, "a cost went uncounted: %s", problem)


# Whether the store keeps a budget for as long as its period lasts.


def durability_problem(store: StoreSettings, limit: Limit) -> str | None:
    """Why the default store cannot be trusted with the limit. With no app, that store is memory,
    and whoever runs a test or a notebook expects nothing to be kept."""
    if store.url.kind != "default" or store.app is None or not _is_long(limit):
        return None
    return (
        f"{limit.rate} needs a store that keeps it, and the default one does not outlive a deploy "
        "or a reboot; set store = 'sqlite:///limits.db' (or 'redis://' or 'postgresql://'), or "
        "store = 'memory://' if you mean to forget it"
    )


def lost_at_reboot(store: StoreSettings, limits: Iterable[Limit]) -> list[str]:
    """A warning for each long limit in a `file://` store, which the user has chosen."""
    return [
        f"allows {limit.rate}, but a reboot empties a file store and so refills it; 'sqlite://', "
        "'postgresql://' and 'redis://' with persistence keep it"
        for limit in (limits if store.url.kind == "file" else ())
        if _is_long(limit)
    ]


def warn_if_forgetful(policy: Policy, log: Log, limits: Iterable[Limit] | None = None) -> None:
    """Once, for the first such limit among `limits`, or else among the policy's own."""
    if warnings := lost_at_reboot(policy.store, policy.all_limits() if limits is None else limits):
        log.once("lost at reboot", logging.WARNING, "a limit %s", warnings[0])


def has_quota(policy: Policy) -> bool:
    """A shadow quota refuses nobody, so it is no reason to refuse a store."""
    return any(x.algorithm.follows_calendar and not x.shadow for x in policy.all_limits())


def _is_long(limit: Limit) -> bool:
    return limit.algorithm.follows_calendar or (limit.count > 0 and limit.period >= WEEK)
