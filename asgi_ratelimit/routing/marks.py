"""`@cost`, `@exempt` and `@limit`: putting them on a view.

A mark only sets an attribute. `views.py` collects those of each view that an app serves, and the
`registry` keeps track of the rest, so that a mark which does nothing is reported.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar
from weakref import WeakSet, WeakValueDictionary

from ..core.errors import ConfigError
from ..core.units import COST, checked_amount
from ..identity.request import Request
from ..runtime.io import UNDER_WAY
from .introspection import closure_of, dotted_name, is_flask, litestar_function, unwrapped

Marked = TypeVar("Marked", bound=Callable[..., Any])
Amount: TypeAlias = int | Callable[[Request], Any]

# The attribute that tells `limit_by`'s dependency from others.
DEFERS: Final = "_ratelimit_defers"
_ATTRIBUTE = "_ratelimit_marks"
_DEEPEST_CLOSURE = 3


class _Unstated(int):
    """The default of a cost, which gives way to one that another mark states."""


_ONE = _Unstated(1)


def cost(n: Amount = _ONE, **units: Amount) -> Callable[[Marked], Marked]:
    """What a request to this endpoint costs: a number, or a function of the `Request`."""
    stated = units if units and isinstance(n, _Unstated) else {COST: n, **units}
    try:
        costs = {
            unit: amount if callable(amount) else checked_amount(amount, unit)
            for unit, amount in stated.items()
        }
    except ValueError as error:
        raise ConfigError(f"@cost: {error}") from None
    return Marker(Marks(costs=costs))


def exempt(endpoint: Marked) -> Marked:
    """Lift every limit from this endpoint."""
    return Marker(Marks(exempt=True))(endpoint)


def limit(name_or_rate: str) -> Callable[[Marked], Marked]:
    """Apply a named limit, or a rate of this endpoint's own, as well as the caller's plan."""
    if not isinstance(name_or_rate, str):
        raise ConfigError("@limit needs a limit's name or a rate, as in @limit('5/minute')")
    return Marker(Marks(limits=(name_or_rate,)))


class Marks(NamedTuple):
    costs: Mapping[str, Amount] = {}
    exempt: bool = False
    limits: tuple[str, ...] = ()

    @property
    def signature(self) -> frozenset[tuple[str, str]]:
        """Each decorator with its unit or limit. Leaves out amounts, which may be new functions."""
        costs = (("@cost", unit) for unit in self.costs)
        limits = (("@limit", text) for text in self.limits)
        return frozenset([*costs, *limits, *([("@exempt", "")] if self.exempt else [])])

    def beside(self, other: "Marks") -> "Marks":
        """Combine with other marks on the same endpoint."""
        limits = tuple(dict.fromkeys(other.limits + self.limits))
        return Marks({**other.costs, **self.costs}, self.exempt or other.exempt, limits)

    def over(self, general: "Marks") -> "Marks":
        """Combine a method's marks with its class's, or a subclass's with its base's."""
        return self if self.exempt or general.exempt else self.beside(general)


class MarkRegistry:
    """Keeps track of marked objects, by `id`, until a route is found to serve them."""

    def __init__(self) -> None:
        # While this is 0, no request needs its endpoint found. A rise hints at a new route.
        self.made = 0
        # What no route of a limited app is known to serve, and of that, what is not yet logged.
        self.unaccounted: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.unreported: WeakValueDictionary[int, Any] = WeakValueDictionary()
        # Keeps what a request has marked, by name, alive until the next request can report it.
        self.marked_in_requests: dict[str, object] = {}
        # The signatures of marks that a framework applies again at each call of a view.
        self.per_call: set[tuple[str, str]] = set()
        # Whatever may be a limited app, started or not: our middleware, and Starlette's apps.
        self.apps: WeakSet[Any] = WeakSet()

    def add(self, target: object) -> None:
        self.made += 1
        with suppress(TypeError):  # it takes no weak reference
            for group in (self.unaccounted, self.unreported):
                group[id(target)] = target
        if UNDER_WAY.get() is not None:
            self.marked_in_requests[dotted_name(target)] = target

    def account_for(self, served: Iterable[object]) -> None:
        for each in served:
            self.unaccounted.pop(id(each), None)
            self.unreported.pop(id(each), None)


registry = MarkRegistry()


def alive(group: WeakValueDictionary[int, Any]) -> list[Any]:
    """The values of one of the registry's groups. Safe while another thread adds to it."""
    return [each for reference in group.valuerefs() if (each := reference()) is not None]


class Marker:
    """The decorator that `cost` and `limit` return."""

    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self._signature = marks.signature

    def __call__(self, endpoint: Marked) -> Marked:
        if (function := litestar_function(endpoint)) is not None:  # Litestar copies its handlers
            self(function)
            return endpoint
        # Flask-RESTful decorates a bound method at each request. That takes no attribute, and
        # raising would answer the request with a 500.
        if not (inspect.ismethod(endpoint) and hasattr(endpoint.__self__, "method_decorators")):
            self._set_on(endpoint)
        if not (self._signature <= registry.per_call and _wraps_a_bound_method(endpoint)):
            registry.add(endpoint)
        return endpoint

    def _set_on(self, endpoint: object) -> None:
        is_app = is_flask(endpoint) or isinstance(getattr(endpoint, "routes", None), list)
        if is_app or not callable(endpoint):
            raise ConfigError(
                f"a mark goes on an endpoint, not on a {type(endpoint).__name__}; to cover many "
                "routes, write a rule such as match = '/admin/{path:path}'"
            )
        marks = self.marks
        if (earlier := marks_on(endpoint)) is not None:
            is_own = _ATTRIBUTE in getattr(endpoint, "__dict__", ())
            marks = marks.beside(earlier) if is_own else marks.over(earlier)
        try:
            setattr(endpoint, _ATTRIBUTE, marks)
        except AttributeError:
            raise ConfigError(
                f"{endpoint!r:.100} cannot carry a mark; mark the function where it is defined"
            ) from None


def marks_on(target: object) -> Marks | None:
    marks = getattr(target, _ATTRIBUTE, None)
    return marks if isinstance(marks, Marks) else None


def _wraps_a_bound_method(target: object, depth: int = _DEEPEST_CLOSURE) -> bool:
    """True of what a framework decorates at each call, even through other decorators."""
    layers = list(unwrapped(target))
    if any(map(inspect.ismethod, layers)):
        return True
    enclosed = closure_of(layers[-1]).values() if depth and layers else ()
    return any(_wraps_a_bound_method(each, depth - 1) for each in enclosed if callable(each))
