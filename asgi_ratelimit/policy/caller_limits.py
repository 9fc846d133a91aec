"""Compiling `Caller.limits`, which come from the program's database and may hold anything."""

from collections.abc import Hashable, Mapping, Set
from sys import getsizeof
from types import MappingProxyType
from typing import Any, Final

from ..core.algorithms import GCRA
from ..core.errors import suggest
from ..core.limit import Limit
from ..runtime.cache import BoundedCache
from ..runtime.log import Log
from .limits import MEASURES, LimitCompiler, is_amendment
from .model import (
    QUOTA_AMOUNTS,
    Limits,
    NamedLimit,
    Override,
    OwnLimits,
    Policy,
    name_meant,
    warn_if_forgetful,
)
from .rates import is_unlimited
from .tables import Place, decoded_json, plain, plain_scalar

_MOST_CACHED: Final = 16_384
# Roughly in characters. It bounds the work of reading a value, and the bytes of the caches.
_LARGEST_VALUE: Final = 8192
_LONGEST_JSON: Final = 65_536
_LONGEST_PROBLEM: Final = 400
_NUMBERS: Final = frozenset({*MEASURES, *QUOTA_AMOUNTS, "burst", "plans"})
# Where the totals go of a limit that stands in for none of the policy's.
_UNLISTED: Final = Limit("callers' own", 0, 0, 0, GCRA)


class CallerLimits:
    """For one policy. Callers whose limits are alike share the result."""

    def __init__(self, policy: Policy, log: Log) -> None:
        self._policy = policy
        self._log = log
        self._names = {*policy.plans, *policy.limits}
        self._values: BoundedCache[Hashable, NamedLimit | str] = BoundedCache(_MOST_CACHED)
        self._mappings: BoundedCache[Hashable, OwnLimits] = BoundedCache(_MOST_CACHED)

    def compile(self, given: object, override: Override | None = None) -> OwnLimits:
        """`override` is the caller's in the policy, which these replace in turn. Never raises."""
        try:
            key = _fingerprint(given) if override is None else (_fingerprint(given), override)
        except Exception:  # some of its values may still be good
            return self._compile(given, override)
        return self._mappings.get(key) or self._mappings.put(key, self._compile(given, override))

    def _compile(self, given: object, override: Override | None) -> OwnLimits:
        if isinstance(given, str | bytes) and len(given) <= _LONGEST_JSON:
            given = {} if _is_blank(given) else decoded_json(given)
        if given is None:
            given = {}
        if not isinstance(given, Mapping):
            problem = (
                "limits: expected a mapping such as {'pro': '100/minute'}, or its JSON in up to "
                f"{_LONGEST_JSON:,} characters, not this {type(given).__name__}"
            )
            return OwnLimits({}, problems={"": problem})
        by_name: dict[str, NamedLimit] = {}
        problems: dict[str, str] = {}
        for key, value in given.items():
            if _is_blank(value):
                continue
            key = plain_scalar(key)
            word = key if isinstance(key, str) else type(key).__name__
            name = name_meant(word, self._names) if word is key else None
            if name is None:
                problems[""] = (
                    f"limits: no plan or named limit is called {word[:60]!r}; "
                    f"{suggest(word, self._names)}"
                )
                break
            if name in by_name or name in problems:
                problems[name] = f"{Place()['limits'][name]}: duplicate key; keep one"
            elif isinstance(result := self._value(name, value, override), str):
                problems[name] = result
            else:
                by_name[name] = result
        return OwnLimits(by_name, problems=problems)

    def _value(self, name: str, value: Any, override: Override | None) -> NamedLimit | str:
        """The limits, or what is wrong."""
        try:
            key = (name, _fingerprint(value), override)
        except Exception as error:
            return f"{Place()['limits'][name]}: {error!s:.{_LONGEST_PROBLEM}}"
        if (result := self._values.get(key)) is None:
            try:
                result = self._parse(name, value, override)
            except Exception as error:
                result = " ".join(str(error).split())[:_LONGEST_PROBLEM]
            self._values.put(key, result)
        return result

    def _parse(self, name: str, value: Any, override: Override | None) -> NamedLimit:
        policy, at = self._policy, Place()["limits"][name]
        replaced = policy.limits.get(name) or NamedLimit(policy.overridden(name, override))
        compiler = LimitCompiler(policy.plans, policy.shadow, policy.store, replaced=replaced)
        items = _listed(plain(value, at, fills_variables=False))
        if name in policy.plans:
            parsed = NamedLimit(compiler.plan(at, name, _unlisted(items)))
        else:
            models = _listed(policy.limit_sources[name])
            models += models[-1:] * len(items)
            parsed = compiler.named(at, name, _unlisted(list(map(_modelled_on, models, items))))
        at.raise_any()
        warn_if_forgetful(policy, self._log, parsed.variants())
        theirs = policy.limits_named(name, with_overrides=False)
        for limits in (parsed.usual, *parsed.by_plan.values()):
            _mark_as_own(tuple(x for x in limits if x not in replaced.variants()), theirs)
        return parsed


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _unlisted(items: list[Any]) -> Any:
    """So that a message about a lone value does not speak of a list."""
    return items[0] if len(items) == 1 and not isinstance(items[0], list) else items


def _is_blank(value: object) -> bool:
    """As a database's column is for a customer who has no limit of their own."""
    return value is None or (isinstance(value, str | bytes) and not value.strip())


def _modelled_on(model: Any, item: Any) -> Any:
    """`item`, with the settings of the policy's own table wherever it gives none."""
    if not isinstance(model, dict) or is_amendment(item):
        return item
    measure = next(each for each in MEASURES if each in model)
    if isinstance(item, str | int | float) and not is_unlimited(str(item)):
        item = {measure: item}
    if not isinstance(item, dict):
        return item
    if measure in item:
        inherited = model.keys() - _NUMBERS
    else:  # a rate's algorithm, for one, would be a mistake on a quota
        inherited = {"per", "shadow", "ban"}
        inherited |= set() if "concurrent" in item else {"unit", "refund_on"}
        inherited |= set() if "quota" in item else {"fair"}
    return {key: model[key] for key in model if key in inherited} | item


def _mark_as_own(limits: Limits, theirs: list[Limit]) -> None:
    """Have each limit counted in the totals of the policy's limit that it stands in for."""
    budgets = {limit.budget for limit in limits}
    spare = [each for each in theirs if each.budget not in budgets]
    for limit in limits:
        same = [each for each in theirs if each.budget == limit.budget]
        in_unit = (each for each in spare if each.unit == limit.unit)
        alike = [x for x in in_unit if x.algorithm.holds_slots == limit.algorithm.holds_slots]
        counted_as = next(iter(same or alike), _UNLISTED)
        spare = [each for each in spare if each is not counted_as]
        limit.mark_as_own(counted_as)


def _fingerprint(value: object) -> Hashable:
    """Equal only for values that compile alike. Raises for one that no policy could hold."""
    if type(value) is MappingProxyType and len(value) == 1:  # the usual case, made quick
        [(name, text)] = value.items()
        if type(name) is type(text) is str and len(name) + len(text) < _LARGEST_VALUE:
            return name, text
    parts: list[Hashable] = []
    unread, size_left = [value], _LARGEST_VALUE
    while unread:
        item = plain_scalar(unread.pop())
        if isinstance(item, str | bytes):
            parts.append(item)
            size_left -= len(item) + 1
        elif isinstance(item, list | tuple | Set | Mapping):
            is_table = isinstance(item, Mapping)
            parts.append((is_table, len(item)))
            if (size_left := size_left - len(item) - 1) >= 0:
                unread += [*item, *item.values()] if isinstance(item, Mapping) else item
        elif item is None or isinstance(item, int | float):
            if (size_left := size_left - getsizeof(item)) >= 0:
                parts.append((repr(item),))  # the number itself would do, but True == 1
        else:
            raise TypeError(f"expected text, a table or a list, not {type(item).__name__}")
        if size_left < 0:
            raise ValueError("far too large to be a limit")
    return tuple(parts)
