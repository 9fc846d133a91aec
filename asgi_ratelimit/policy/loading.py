"""Putting a whole policy together, or raising one ConfigError with all its mistakes."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, suggest
from ..core.units import BUILT_IN_UNITS, SECOND
from ..runtime.apps import real_path
from ..runtime.collector import no_full_collections
from .expansion import Normalizer
from .files import USE_LOOKUP, parse_file, read_bytes
from .identity import UNKNOWN_LIMIT, Customers, compile_identity, parse_timeout
from .limits import LimitCompiler
from .model import Overrides, Policy, StoreSettings, durability_problem
from .problems import Problems, inside
from .rules import RuleCompiler
from .schema import MOST_CUSTOMERS, MOST_NAMES, MOST_RULES, PolicyFile
from .store_url import StoreURL, parse_store_url

_SIZE_LIMITS = {
    "customers": MOST_CUSTOMERS,
    "routes": MOST_RULES,
    "plans": MOST_NAMES,
    "limits": MOST_NAMES,
}
_LONGEST_NAME = 100
_COARSEST_FILE_TIME = 2.0


@dataclass
class PolicySource:
    """A policy file, with the settings that the program overrides."""

    path: Path
    overrides: Overrides

    def __post_init__(self) -> None:
        self._absolute = self.path.absolute()  # the program may change directory later
        self._folder = real_path(self.path).parent

    def read(self) -> bytes:
        return read_bytes(self._absolute)

    def stamp(self) -> tuple[int, ...] | None:
        """Changes when the file does. None while it is too new for its times to show that."""
        try:
            status = self._absolute.stat()
        except OSError:
            return None
        settled = abs(time.time() - status.st_ctime) > _COARSEST_FILE_TIME
        return (
            (status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns)
            if settled
            else None
        )

    def load(self, content: bytes, running_store: StoreSettings | None = None) -> Policy:
        """At a reload, the limits must suit `running_store`, which changes only at a restart."""
        policy = self._load(content)
        if running_store is None or running_store == policy.store:
            return policy
        for limit in policy.all_limits():
            if durability_problem(running_store, limit):
                raise ConfigError(
                    f"{self.path}: {limit.rate} needs the new store, but the default one is in "
                    "use until a restart; restart the workers"
                )
        return policy

    def _load(self, content: bytes) -> Policy:
        with suppress(MemoryError), no_full_collections():
            data = parse_file(self.path, content)
            return _compile(data, str(self.path), self.overrides, self._folder)
        raise ConfigError(f"{self.path}: too large for this process's memory; {USE_LOOKUP}")


def load_value(value: Any, overrides: Overrides) -> Policy:
    """Load a rate, a list of rates or a mapping shaped like the file."""
    if isinstance(value, Path) or (
        isinstance(value, str) and value.lower().endswith((".toml", ".json", ".yaml", ".yml"))
    ):
        raise ConfigError(f"policy: that is a file's name; write Limiter.from_file({str(value)!r})")
    if not isinstance(value, Mapping):
        value = {"plans": {"default": value}}
    policy = _compile(value, "policy", overrides)
    if policy.reload:
        raise ConfigError("policy: reload: there is no file to follow; use Limiter.from_file")
    return policy


def _compile(data: Any, source: str, overrides: Overrides, folder: Path | None = None) -> Policy:
    problems = Problems(source)
    if not isinstance(data, Mapping):
        raise ConfigError(f"{source}: expected a table at the top, with a key such as 'plans'")
    for key, most in _SIZE_LIMITS.items():
        if isinstance(data.get(key), Mapping | list) and len(data[key]) > most:
            fix = USE_LOOKUP if key == "customers" else "remove some"
            raise ConfigError(f"{source}: {key}: more than the limit of {most:,}; {fix}")
    plain = Normalizer(problems, fills_variables=True).plain(_overridden(data, overrides))
    file = problems.table("", PolicyFile, plain)
    _check_names(file, problems)
    if not data.get("plans") and not data.get("limits"):
        problems.add("plans", "there are no limits; add a plan such as default = '100/minute'")

    store = _store_settings(file, overrides, folder, problems)
    compiler = LimitCompiler(problems, file.plans, file.shadow, store)
    plans = {n: compiler.plan(inside("plans", n), n, value) for n, value in file.plans.items()}
    limits = {n: compiler.named(inside("limits", n), n, value) for n, value in file.limits.items()}
    customers = Customers(file.customers, plans, compiler)
    custom_units = frozenset(compiler.units - BUILT_IN_UNITS)
    default_plan = _default_plan(file, problems)
    if {"ietf-10", "ietf-12"} <= set(file.headers):
        problems.add("headers", "ietf-10 and ietf-12 use the same header names; keep one")

    policy = Policy(
        source=source,
        store=store,
        identity=compile_identity(file.identity, compiler, default_plan),
        plans=plans,
        default_plan=default_plan,
        limits=limits,
        limit_sources=file.limits,
        rules=RuleCompiler(problems, plans, limits, custom_units).table(file.routes),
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
    problems.raise_any()
    return policy


def _overridden(data: Mapping[str, Any], overrides: Overrides) -> Mapping[str, Any]:
    given = {"store": overrides.store, "prefix": overrides.prefix}
    data = {**data, **{key: value for key, value in given.items() if value is not None}}
    identity = data.get("identity") or {}
    if overrides.trusted_proxies is not None and isinstance(identity, Mapping):
        data["identity"] = {**identity, "trusted_proxies": overrides.trusted_proxies}
    return data


def _check_names(file: PolicyFile, problems: Problems) -> None:
    for section, names in (("plans", file.plans), ("limits", file.limits)):
        for name in names:
            place = inside(section, name)
            if not 0 < len(name) <= _LONGEST_NAME or not name.replace("\xa0", " ").isprintable():
                problems.add(place, f"a name needs 1 to {_LONGEST_NAME} printable characters")
                problems.raise_any()
            elif name == UNKNOWN_LIMIT:
                problems.add(place, "this name is taken by the identity setting; rename it")
            elif section == "limits" and name in file.plans:
                problems.add(place, "a plan has this name too; rename one of them")


def _default_plan(file: PolicyFile, problems: Problems) -> str | None:
    if file.default_plan:
        if file.default_plan not in file.plans:
            fix = suggest(file.default_plan, file.plans)
            problems.add("default_plan", f"unknown plan {file.default_plan!r:.60}; {fix}")
        return file.default_plan
    if len(file.plans) > 1:
        problems.add(
            "default_plan",
            "with several plans, say which is for anonymous callers, as in default_plan = "
            f"{next(iter(file.plans))!r} (in TOML, above the first [table])",
        )
    return next(iter(file.plans), None)


def _store_settings(
    file: PolicyFile, overrides: Overrides, folder: Path | None, problems: Problems
) -> StoreSettings:
    if not re.fullmatch(r"[\w.:/-]{1,64}", file.prefix, re.ASCII):
        problems.add("prefix", "use 1 to 64 letters, digits and any of _ . : / -")
    # A path that the program gives is the program's own, and starts at its working folder.
    parse_url = partial(parse_store_url, folder=None if overrides.store else folder)
    url = problems.parse("store", parse_url, file.store, StoreURL())
    # A mistake in the URL must not also be reported as the lack of a store.
    return StoreSettings(
        url=StoreURL("memory") if problems.has("store") else url,
        prefix=file.prefix,
        timeout=problems.parse("store_timeout", parse_timeout, file.store_timeout, SECOND),
        on_error=file.on_store_error,
        fallback_share=file.fallback_share,
        max_keys=file.max_keys,
        credentials=overrides.credentials,
        app=overrides.app,
    )
