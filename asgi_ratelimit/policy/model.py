"""A policy as the request path uses it: checked, compiled and never changed again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..core.address import Networks, ipv6_network
from ..core.caller import AddressCaller, Caller
from ..core.limit import Limit
from .store_url import StoreURL

if TYPE_CHECKING:
    from .routes import RuleTable

Limits = tuple[Limit, ...]


@dataclass(frozen=True, slots=True)
class NamedLimit:
    usual: Limits
    by_plan: Mapping[str, Limits] = field(default_factory=dict)

    def on_plan(self, plan: str | None) -> Limits:
        return self.by_plan.get(plan or "", self.usual)

    def variants(self) -> Iterator[Limit]:
        for limits in (self.usual, *self.by_plan.values()):
            yield from limits


@dataclass(frozen=True, slots=True)
class Override:
    """A customer's own limits. They take the plan's name, and so carry on from its budgets."""

    plan: str | None
    limits: Limits
    _by_plan: dict[str, Limits] = field(default_factory=dict, compare=False)

    def named(self, plan: str) -> Limits:
        if plan not in self._by_plan:
            self._by_plan[plan] = tuple(replace(limit, name=plan) for limit in self.limits)
        return self._by_plan[plan]


@dataclass(frozen=True, slots=True, eq=False)
class IdentityRules:
    # (kind, name), where kind is "header", "bearer", "query" or "cookie"
    key_sources: tuple[tuple[str, bytes], ...]
    api_key_plan: str | None
    user_plan: str | None
    trusted_proxies: Networks
    trusts_unix: bool
    forwarded_header: bytes
    ipv6_prefix: int
    allow: Networks | None
    lookup_ttl: int
    lookup_timeout: int
    unknown_limit: Limits


@dataclass(frozen=True, slots=True)
class StoreSettings:
    url: StoreURL
    prefix: str
    timeout: int
    on_error: str
    fallback_share: float
    max_keys: int


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    # The file's name, or "policy" for one given in code.
    source: str
    store: StoreSettings
    identity: IdentityRules
    plans: Mapping[str, Limits]
    # None only in a policy with no plans, which has named limits alone.
    default_plan: str | None
    limits: Mapping[str, NamedLimit]
    rules: "RuleTable"
    # These three are keyed by store spelling, SHA-256 of the key, and store spelling.
    customers: Mapping[str, Caller]
    api_keys: Mapping[bytes, Caller]
    overrides: Mapping[str, Override]
    custom_units: frozenset[str]
    header_styles: tuple[str, ...]
    reset_as_epoch: bool
    enabled: bool
    shadow: bool
    reload: bool
    max_waiters: int
    # The customers' keys that have been presented, so that each is hashed only once.
    keys_seen: dict[bytes, tuple[Caller, bytes]] = field(default_factory=dict, repr=False)

    def who(self, caller: Caller) -> str:
        return caller._who or "ip:" + ipv6_network(caller.id, self.identity.ipv6_prefix)

    def plan_of(self, caller: Caller) -> str | None:
        """The plan that the caller names, which may not exist, or else the one that applies."""
        if caller.plan is not None:
            return caller.plan
        if type(caller) is AddressCaller:
            return self.default_plan
        customer = self.customers.get(caller._who)
        return (customer and customer.plan) or self.identity.user_plan

    def plan_limits(self, plan: str, who: str) -> Limits:
        override = self.overrides.get(who)
        if override is not None and override.plan in (plan, None):
            return override.named(plan)
        return self.plans[plan]

    def limits_named(self, name: str) -> list[Limit]:
        """One limit for each budget under a plan's or a named limit's name."""
        if name in self.limits:
            found = list(self.limits[name].variants())
        else:
            overrides = (each for each in self.overrides.values() if each.plan in (name, None))
            found = [
                *self.plans[name],
                *(limit for each in overrides for limit in each.named(name)),
            ]
        budgets: dict[str, Limit] = {}
        for limit in found:
            budgets.setdefault(limit.budget, limit)
        return list(budgets.values())
