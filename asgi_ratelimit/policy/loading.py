"""Putting a whole policy together, or raising one ConfigError with all its mistakes."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from ..core.address import Networks
from ..core.caller import LONGEST_API_KEY, Caller, api_key_digest, stored_name
from ..core.errors import ConfigError, suggest
from ..core.units import BUILT_IN_UNITS, COST
from ..runtime.collector import no_full_collections
from ..runtime.places import real_path
from .files import PARSERS, USE_LOOKUP, parse_file, read_bytes
from .limits import LimitCompiler, request_limits
from .model import (
    UNKNOWN_LIMIT,
    IdentityRules,
    Limits,
    NamedLimit,
    Override,
    Overrides,
    Policy,
    StoreSettings,
    missing_parameter,
    quotas_in,
    unknown_named_limit,
    unknown_unit,
)
from .rates import is_unlimited, parse_rates
from .routes import Pattern, Rule, RuleTable
from .schema import CustomerTable, IdentityTable, PolicyFile, RouteRuleTable
from .store_url import StoreURL, parse_store_url
from .tables import Place, plain, updated

_MOST_ENTRIES = {"customers": 1_000_000, "routes": 20_000, "plans": 10_000, "limits": 10_000}
_LONGEST_NAME = 100


class PolicySource:
    """A policy file, with the settings that the program overrides."""

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.path = path
        self.absolute = path.absolute()  # the program may change directory later
        self._folder = real_path(path).parent
        self._overrides = overrides

    def read(self) -> bytes:
        return read_bytes(self.absolute)

    def load(self, content: bytes) -> Policy:
        with suppress(MemoryError), no_full_collections():
            data = parse_file(self.path, content)
            return _compile(data, str(self.path), self._overrides, self._folder)
        raise ConfigError(f"{self.path}: too large for this process's memory; {USE_LOOKUP}")


def load_value(value: Any, overrides: Overrides) -> Policy:
    """Load a rate, a list of rates or a mapping shaped like the file."""
    if isinstance(value, Path) or (isinstance(value, str) and value.lower().endswith((*PARSERS,))):
        raise ConfigError(f"policy: that is a file's name; write Limiter.from_file({str(value)!r})")
    if not isinstance(value, Mapping):
        value = {"plans": {"default": value}}
    policy = _compile(value, "policy", overrides)
    if policy.reload:
        raise ConfigError("policy: reload: there is no file to follow; use Limiter.from_file")
    return policy


def _compile(data: Any, source: str, overrides: Overrides, folder: Path | None = None) -> Policy:
    if not isinstance(data, Mapping):
        raise ConfigError(f"{source}: expected a table at the top, with a key such as 'plans'")
    for key, most in _MOST_ENTRIES.items():
        if isinstance(data.get(key), Mapping | list) and len(data[key]) > most:
            fix = USE_LOOKUP if key == "customers" else "remove some"
            raise ConfigError(f"{source}: {key}: more than the limit of {most:,}; {fix}")
    at = Place(source)
    file = PolicyFile(plain(_overridden(data, overrides), at, fills_variables=True), at)
    _check_names(at, file)
    if not (file.plans or file.limits or at["limits"].is_spoiled):
        at["plans"].report("there are no limits; add a plan such as default = '100/minute'")
    if {"ietf-10", "ietf-12"} <= set(file.headers):
        at["headers"].report("ietf-10 and ietf-12 use the same header names; keep one")

    for table, names in (("plans", file.plans), ("limits", file.limits)):
        for name in [x for x in names if x in file.known_keys and _is_no_limit(names[x])]:
            at[table][name].report("this is a setting; in TOML, move it above the first [table]")
            del names[name]

    store = _store(at["store"], file, overrides, folder)
    compiler = LimitCompiler(file.plans, file.shadow, store)
    plans = {name: compiler.plan(at["plans"][name], name, x) for name, x in file.plans.items()}
    limits = {name: compiler.named(at["limits"][name], name, x) for name, x in file.limits.items()}
    customers = _Customers(plans, compiler)
    for id, value in file.customers.items():
        customers.add(at["customers"][id], id, value)
    custom_units = frozenset(compiler.units - BUILT_IN_UNITS)
    default_plan = _default_plan(at["default_plan"], file)
    policy = Policy(
        source=source,
        store=store,
        identity=_identity(at["identity"], file, default_plan, overrides),
        plans=plans,
        default_plan=default_plan,
        limits=limits,
        limit_sources=file.limits,
        rules=_rules(at["routes"], file, limits, custom_units),
        customers=customers.callers,
        api_keys=customers.api_keys,
        overrides=customers.overrides,
        custom_units=custom_units,
        sends_x_ratelimit="x-ratelimit" in file.headers,
        ietf_draft=next((draft for draft in (10, 12) if f"ietf-{draft}" in file.headers), 0),
        reset_as_epoch=file.reset_header == "epoch",
        enabled=file.enabled,
        shadow=file.shadow,
        reload=file.reload,
        max_waiters=file.max_waiters,
    )
    at.raise_any()
    return policy


def _overridden(data: Mapping[str, Any], overrides: Overrides) -> Mapping[str, Any]:
    given = {"store": overrides.store, "prefix": overrides.prefix}
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    identity = data.get("identity") or {}
    if overrides.trusted_proxies is not None and isinstance(identity, Mapping):
        changes["identity"] = updated(identity, {"trusted_proxies": overrides.trusted_proxies})
    return updated(data, changes)


def _check_names(at: Place, file: PolicyFile) -> None:
    for section, names in (("plans", file.plans), ("limits", file.limits)):
        for name in names:
            place = at[section][name]
            if not 0 < len(name) <= _LONGEST_NAME or not name.replace("\xa0", " ").isprintable():
                place.report(f"a name needs 1 to {_LONGEST_NAME} printable characters")
                place.raise_any()
            elif name == UNKNOWN_LIMIT:
                place.report("this name is taken by the identity setting; rename it")
            elif section == "limits" and name in file.plans:
                place.report("a plan has this name too; rename one of them")


def _known_plan(at: Place, plan: str | None, plans: Collection[str]) -> str | None:
    if plan is not None and plan not in plans:
        at.report(f"unknown plan {plan!r:.60}; {suggest(plan, plans)}")
    return plan


def _is_no_limit(value: Any) -> bool:
    """A real plan may have a setting's name, such as `store`."""
    try:
        return not (
            isinstance(value, dict | list) or is_unlimited(text := str(value)) or parse_rates(text)
        )
    except ValueError:
        return True


def _default_plan(at: Place, file: PolicyFile) -> str | None:
    first = next(iter(file.plans), None)
    if not file.default_plan and len(file.plans) > 1:
        at.report(
            "with several plans, say which is for anonymous callers, as in default_plan = "
            f"{first!r} (in TOML, above the first [table])"
        )
    return _known_plan(at, file.default_plan or first, file.plans)


def _store(at: Place, file: PolicyFile, overrides: Overrides, folder: Path | None) -> StoreSettings:
    # A path that the program gives is the program's own, and starts at its working folder.
    url = at.parse(parse_store_url, file.store, None if overrides.store else folder)
    return StoreSettings(
        # A mistake in the URL must not also be reported as the lack of a store.
        url=url if url and not at.is_spoiled else StoreURL("memory"),
        prefix=file.prefix,
        timeout=file.store_timeout,
        on_error=file.on_store_error,
        fallback_share=file.fallback_share,
        max_keys=file.max_keys,
        credentials=overrides.credentials,
        app=overrides.app,
    )


class _Customers:
    def __init__(self, plans: Mapping[str, Limits], compiler: LimitCompiler) -> None:
        self.callers: dict[str, Caller] = {}
        self.api_keys: dict[bytes, Caller] = {}
        self.overrides: dict[str, Override] = {}
        self._plans = plans
        self._compiler = compiler
        # Many customers share a few overrides, and compiling each anew would slow the load.
        self._compiled: dict[tuple[str | None, str], Override] = {}

    def add(self, at: Place, id: str, value: Any) -> None:
        table = CustomerTable(value, at)
        caller = Caller(id, _known_plan(at["plan"], table.plan, self._plans), table.attrs)
        who = stored_name(caller)
        self.callers[who] = caller
        for index, key in enumerate(table.api_keys):
            place = at["api_keys"][index]
            # An empty key is an optional variable that was left unset.
            digest = place.parse(_key_digest, key) if key else None
            if digest and (owner := self.api_keys.setdefault(digest, caller)) is not caller:
                place.report(
                    f"this API key also belongs to {Place()['customers'][owner.id]}; "
                    "give each customer keys of their own"
                )
        if table.override is not None:
            same = (table.plan, repr(table.override))
            if same not in self._compiled:
                only_plan = next(iter(self._plans)) if len(self._plans) == 1 else ""
                replaced = NamedLimit(self._plans.get(table.plan or only_plan, ()))
                compiler = replace(self._compiler, replaced=replaced)
                limits = compiler.plan(at["override"], table.plan or "", table.override)
                self._compiled[same] = Override(table.plan, limits)
            self.overrides[who] = self._compiled[same]


def _key_digest(text: str) -> bytes:
    """The digest of a key as a policy gives it: in the clear, or already as `sha256:HEX`."""
    if text[:7].lower() != "sha256:":
        if len(text) > LONGEST_API_KEY:
            raise ValueError(f"longer than {LONGEST_API_KEY} characters, so it would never match")
        return api_key_digest(text)
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text[7:].strip()):
        raise ValueError("'sha256:' needs 64 hex digits; `asgi-ratelimit hash-key` prints them")
    return bytes.fromhex(text[7:].strip())


def _identity(
    at: Place, file: PolicyFile, default_plan: str | None, overrides: Overrides
) -> IdentityRules:
    table = IdentityTable(file.identity, at)
    if table.api_key_plan and len(table.api_key) != 1:
        at["api_key_plan"].report(
            "trusts any key, so name the one source that your gateway verifies, "
            "as in api_key = 'header:X-API-Key'"
        )
    if not 1 <= table.ipv6_prefix <= 128:
        at["ipv6_prefix"].report("must be from 1 to 128; 64 is one subscriber")
    guesses = partial(request_limits, UNKNOWN_LIMIT, per="ip", shadow=file.shadow)
    unknown_limit = at["unknown_limit"].parse(guesses, table.unknown_limit) or ()
    if quotas_in(unknown_limit):
        at["unknown_limit"].report("this cannot be a quota; write a rate such as '60/minute'")
    proxies, allow, deny = map(_words, (table.trusted_proxies, table.allow, table.deny))
    return IdentityRules(
        key_sources=tuple(table.api_key),
        api_key_plan=_known_plan(at["api_key_plan"], table.api_key_plan or None, file.plans),
        user_plan=_known_plan(at["user_plan"], table.user_plan or None, file.plans) or default_plan,
        has_user_plan=bool(table.user_plan),
        trusted_proxies=_networks(at["trusted_proxies"], proxies, but="unix"),
        trusts_unix="unix" in proxies,
        has_programs_proxies=overrides.trusted_proxies is not None,
        forwarded_header=table.forwarded_header,
        ipv6_prefix=table.ipv6_prefix,
        allow=_networks(at["allow"], allow) or None,
        deny=_networks(at["deny"], deny) or None,
        deny_texts=tuple(deny),
        lookup_ttl=table.lookup_ttl,
        lookup_timeout=table.lookup_timeout,
        unknown_limit=unknown_limit,
    )


def _words(texts: list[str]) -> list[str]:
    """One environment variable often holds several networks."""
    return [word for text in texts for word in text.lower().replace(",", " ").split()]


def _networks(at: Place, texts: list[str], but: str = "") -> Networks:
    networks = []
    for index, text in enumerate(texts):
        try:
            if text != but:
                networks.append(ip_network(text, strict=False))
        except ValueError:
            fix = "write one like '10.0.0.0/8'"
            at[index].report(f"{text!r:.60} is not an address or network; {fix}")
    return Networks(networks)


def _rules(
    at: Place, file: PolicyFile, limits: Mapping[str, NamedLimit], units: Collection[str]
) -> RuleTable:
    rules = RuleTable()
    for index, value in enumerate(file.routes):
        table, match = RouteRuleTable(value, at[index]), at[index]["match"]
        rule = _rule(at[index], table, file, units)
        if isinstance(value, dict) and not value.get("match"):
            match.report("missing; add one like match = 'POST /export'")
        for position, text in enumerate(table.match):
            place = match[position] if len(table.match) > 1 else match
            if (pattern := place.parse(Pattern, text)) is None:
                continue
            earlier, earlier_rule = rules.hiding(pattern) or (pattern, rule)
            if earlier_rule is not rule:
                place.report(
                    f"{pattern.text!r} is hidden by {earlier_rule.place} ({earlier.text!r}), as "
                    "the first match wins; move it above that rule, or merge the two"
                )
            for named in filter(None, map(limits.get, rule.limits)):
                if problem := missing_parameter(named, pattern.parameters):
                    place.report(problem)
            rules.add(pattern, rule)
    return rules


def _rule(at: Place, table: RouteRuleTable, file: PolicyFile, units: Collection[str]) -> Rule:
    plan = _known_plan(at["plan"], table.plan, file.plans)
    for index, name in enumerate(table.limits):
        if name not in file.limits:
            at["limits"][index].report(unknown_named_limit(name, file.limits, file.plans))
    if table.exempt and (table.cost is not None or table.limits or plan):
        at["exempt"].report(
            "lifts everything, so cost, limits and plan would do nothing; remove them, "
            "or write cost = 0 to lift only the plan"
        )
    for unit in table.cost or ():
        if unit != COST and unit not in units:
            at["cost"][unit].report(unknown_unit(unit, units))
    limits = tuple(dict.fromkeys(table.limits))
    return Rule(str(at), table.cost or {}, plan, table.exempt, limits, table.optional)
