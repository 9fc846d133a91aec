"""`@cost`, `@exempt` and `@limit`. They only leave a note on the endpoint."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

from ..core.errors import ConfigError
from ..core.units import COST, checked_amount
from ..identity.request import Request
from .placement import is_flask

Marked = TypeVar("Marked", bound=Callable[..., Any])
Amount: TypeAlias = int | Callable[[Request], Any]

_ATTRIBUTE = "_ratelimit_marks"


@dataclass(frozen=True, slots=True)
class Marks:
    costs: Mapping[str, Amount] = field(default_factory=dict)
    exempt: bool = False
    limits: tuple[str, ...] = ()

    def beside(self, other: "Marks") -> "Marks":
        limits = tuple(dict.fromkeys(other.limits + self.limits))
        return Marks({**other.costs, **self.costs}, self.exempt or other.exempt, limits)

    def over(self, general: "Marks") -> "Marks":
        """A method's marks over its class's, or a subclass's over its base's."""
        return self if self.exempt or general.exempt else self.beside(general)


class _Registry:
    def __init__(self) -> None:
        # Until some mark is made, no request needs its endpoint found. Each new one hints that a
        # route has been added.
        self.made = 0
        self.marked: WeakSet[Any] = WeakSet()


registry = _Registry()


class Marker:
    """The decorator that `cost` and `limit` return."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        registry.made += 1

    def __call__(self, endpoint: Marked) -> Marked:
        is_app = is_flask(endpoint) or isinstance(getattr(endpoint, "routes", None), list)
        if is_app or not callable(endpoint):
            raise ConfigError(
                f"a mark goes on an endpoint, not on a {type(endpoint).__name__}; to cover many "
                "routes, write a rule such as match = '/admin/{path:path}'"
            )
        marks = self._marks
        if (earlier := marks_on(endpoint)) is not None:
            is_own = _ATTRIBUTE in getattr(endpoint, "__dict__", ())
            marks = marks.beside(earlier) if is_own else marks.over(earlier)
        try:
            setattr(endpoint, _ATTRIBUTE, marks)
        except AttributeError:
            raise ConfigError(
                f"{endpoint!r:.100} cannot carry a mark; mark the function where it is defined"
            ) from None
        with suppress(TypeError):
            registry.marked.add(endpoint)
        return endpoint


def marks_on(target: object) -> Marks | None:
    marks = getattr(target, _ATTRIBUTE, None)
    return marks if isinstance(marks, Marks) else None


def cost(n: Amount = 1, **units: Amount) -> Callable[[Marked], Marked]:
    """What a request to this endpoint costs: a number, or a function of the `Request`."""
    try:
        costs = {
            unit: amount if callable(amount) else checked_amount(amount, unit)
            for unit, amount in {COST: n, **units}.items()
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
