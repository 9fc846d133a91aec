"""`@cost`, `@exempt` and `@limit`: putting them on a view, and keeping track of every one."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar
from weakref import WeakSet, WeakValueDictionary

from ..core.errors import ConfigError
from ..core.units import COST, checked_amount
from ..identity.request import Request
from ..policy.rates import Rate, parse_rates
from ..runtime.io import UNDER_WAY

_MOST_LAYERS = 20


def unwrapped(target: Any) -> Iterator[Any]:
    """The target, and then whatever each layer wraps."""
    for _ in range(_MOST_LAYERS):
        if target is None:
            return
        yield target
        if isinstance(target, partial):
            target = target.func
        elif inspect.ismethod(target):
            target = target.__func__
        elif inspect.isfunction(target) and target.__module__ == "rest_framework.decorators":
            target = closure_of(target).get("func")  # @api_view does not set __wrapped__
        else:
            target = getattr(target, "__wrapped__", None)


def closure_of(function: Any) -> dict[str, Any]:
    """The variables of enclosing functions that `function` uses, by name."""
    if not inspect.isfunction(function):
        return {}
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return variables


def litestar_function(handler: Any) -> Any:
    """The function that a Litestar route handler calls. None for anything else."""
    if not any(base.__module__ == "litestar.handlers.base" for base in type(handler).__mro__):
        return None
    function = handler.fn
    while type(function).__module__.startswith("litestar."):  # for a thread, or a listener
        function = getattr(function, "func", None) or getattr(function, "_fn", None)
    return function


def is_flask(app: object) -> bool:
    """Also true of Quart, which has Flask's interface."""
    return hasattr(app, "url_map") and isinstance(getattr(app, "view_functions", None), dict)


def class_of(chain: list[Any]) -> type | None:
    """The class behind a class-based view or a callable object, given its `unwrapped` layers."""
    for each in chain:
        for cls in (each, getattr(each, "view_class", None), getattr(each, "cls", None)):
            if isinstance(cls, type):
                return cls
    return None if inspect.isroutine(chain[-1]) else type(chain[-1])


def dotted_name(target: object) -> str:
    """The same in every worker. Stored budgets are named after it, so it must not change."""
    named = target if hasattr(target, "__qualname__") else type(target)
    module = str(getattr(named, "__module__", "")).replace("__mp_main__", "__main__")
    qualname = str(getattr(named, "__qualname__", ""))
    if qualname.endswith("WrappedAPIView"):  # the class that REST framework's @api_view builds
        qualname = getattr(named, "__name__", qualname)
    return f"{module}.{qualname.replace('<locals>.', '')}"


Marked = TypeVar("Marked", bound=Callable[..., Any])
Amount: TypeAlias = int | Callable[[Request], Any]

_ATTRIBUTE = "_ratelimit_marks"


@dataclass(frozen=True, slots=True)
class Marks:
    costs: Mapping[str, Amount] = field(default_factory=dict)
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

    def account_for(self, ids: Iterable[int]) -> None:
        for each in ids:
            self.unaccounted.pop(each, None)
            self.unreported.pop(each, None)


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


def marks_left_by(decorator: Callable[[Any], Any]) -> list[Marks]:
    """What a decorator will mark a view with, when its framework applies it at each call."""

    def placeholder(*arguments: object, **options: object) -> None:
        pass

    try:
        layers = [*unwrapped(decorator(placeholder)), placeholder]
    except Exception:  # it works only in a request, and any mark in it is reported then
        layers = [placeholder]
    found = [marks for each in reversed(layers) if (marks := marks_on(each))]
    registry.account_for(map(id, layers))
    registry.per_call.update(*(marks.signature for marks in found))
    return found


def _wraps_a_bound_method(target: object, depth: int = 3) -> bool:
    """True of what a framework decorates at each call, even through other decorators."""
    layers = list(unwrapped(target))
    if any(map(inspect.ismethod, layers)):
        return True
    enclosed = closure_of(layers[-1]).values() if depth and layers else ()
    return any(_wraps_a_bound_method(each, depth - 1) for each in enclosed if callable(each))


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


def rates_in(text: str) -> list[Rate]:
    """Of a `@limit`. Empty for a named limit, or for a mistake, which validation reports."""
    try:
        return parse_rates(text)
    except ValueError:
        return []


class BudgetNames:
    """The names given out so far in one app, whose routes are always read in the same order."""

    def __init__(self) -> None:
        self._namesakes: dict[str, list[object]] = {}
        # A store tells budgets apart by name and period. The value is what carries the mark.
        self._taken: dict[tuple[str, int], object] = {}

    def of_endpoint(self, target: object) -> str:
        """Its dotted name. Later functions or classes with the same one get `#2`, `#3`..."""
        target = getattr(target, "__func__", target)
        name = dotted_name(target)
        namesakes = self._namesakes.setdefault(name, [])
        position = next((i for i, each in enumerate(namesakes) if each is target), len(namesakes))
        if position == len(namesakes):
            namesakes.append(target)
        return f"{name}#{position + 1}" if position else name

    def of_rate(self, rate: str, endpoint_name: str, carrier: object) -> str:
        """The endpoint's name, with `@2`, `@3`... if another carrier already has that budget.

        Two separately marked results of `Page.as_view()` are two carriers with one name.
        """
        periods = [each.period for each in rates_in(rate)]
        name, numbers = endpoint_name, count(2)
        while any(self._taken.get((name, period), carrier) is not carrier for period in periods):
            name = f"{endpoint_name}@{next(numbers)}"
        self._taken.update({(name, period): carrier for period in periods})
        return name


_DEEPEST_CLOSURE = 3


class Misplaced(NamedTuple):
    """A mark that was surely meant for one of the app's routes, but that no request will meet."""

    carrier: object
    reason: str

    def __str__(self) -> str:
        return f"{dotted_name(self.carrier)}: its mark {self.reason}"


class MarkSurvey:
    def __init__(self) -> None:
        self.mistakes: list[str] = []
        # By id. Holding the objects keeps their ids from being used again.
        self._served: dict[int, object] = {}
        # The id of each served object, with the signature of the marks that it is served under.
        self._served_under: set[tuple[int, object]] = set()
        self._misplaced: list[Misplaced] = []

    def note_served(self, chain: list[Any], marks: Marks) -> None:
        """`chain` is a callable that requests reach, and all that it wraps."""
        self._served.update((id(each), each) for each in chain)
        self._served_under.update((id(each), marks.signature) for each in chain)
        if chain:
            self._note_closure(chain[-1], _DEEPEST_CLOSURE)

    def note_class(self, cls: type, *, is_viewset: bool) -> None:
        self._served.update((id(base), base) for base in cls.__mro__)
        if not is_viewset:  # whose other handlers may belong to other routes, or to none
            reason = "is on a method that handles no HTTP method; mark the class or a handler"
            methods = filter(inspect.isfunction, vars(cls).values())
            self._misplaced += [Misplaced(each, reason) for each in methods if marks_on(each)]

    def note_dependency(self, call: object) -> None:
        if isinstance(call, Marker):
            self.mistakes.append("a mark is inside Depends(); make it the endpoint's decorator")
        elif marks_on(call):
            self._misplaced.append(Misplaced(call, "is on a dependency; move it to the endpoint"))

    def serves(self, target: object) -> bool:
        if id(target) in self._served:
            return True
        if inspect.ismethod(target):  # it carries no mark of its own
            return False
        # An app factory may mark a new wrapper of a shared view for each app that it builds.
        signature = (marks_on(target) or Marks()).signature
        _, *inner = unwrapped(target)
        return any((id(each), signature) in self._served_under for each in inner)

    def misplaced(self) -> list[Misplaced]:
        """Another app may yet serve one of these, in which case it is no mistake."""
        reason = "is on a wrapper made after the route; put the route's decorator on top"
        late_wrappers = [
            Misplaced(marked, reason)
            for marked in alive(registry.unaccounted)
            if any(id(inner) in self._served for inner in unwrapped(marked))
            and not any(map(inspect.ismethod, unwrapped(marked)))  # made for one call of a method
        ]
        return [each for each in self._misplaced + late_wrappers if not self.serves(each.carrier)]

    def _note_closure(self, function: Any, depth: int) -> None:
        reason = "is hidden by a decorator that lacks functools.wraps; put the mark above it"
        for inner in filter(inspect.isfunction, closure_of(function).values()):
            if not marks_on(inner):
                if depth:
                    self._note_closure(inner, depth - 1)
            elif not _is_in_scope(inner, function):
                self._misplaced.append(Misplaced(inner, reason))


def _is_in_scope(inner: Any, outer: Any) -> bool:
    """Whether `inner` is a helper defined beside `outer`, and not a decorator's argument."""
    scope, _, _ = inner.__code__.co_qualname.rpartition(".")
    outer_scope, _, _ = outer.__code__.co_qualname.rpartition(".")
    is_called_by_name = inner.__code__.co_name in outer.__code__.co_freevars
    is_enclosing = outer_scope == scope or (is_called_by_name and outer_scope.startswith(scope))
    return bool(scope and is_enclosing and inner.__globals__ is outer.__globals__)


# The attribute that tells `limit_by`'s dependency from others.
DEFERS: Final = "_ratelimit_defers"
_VERBS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
_DISPATCHERS = ("dispatch", "dispatch_request", "__call__")


@dataclass(frozen=True, slots=True, eq=False)
class Endpoint:
    """What answers one method of one route."""

    label: str
    marks: Marks = field(default_factory=Marks)
    # For each of `marks.limits`, the name of the budget if it turns out to be a rate.
    owners: Mapping[str, str] = field(default_factory=dict)
    # For each of those, the route's name, which callers see and a quota is stored under.
    route_names: dict[str, str] = field(default_factory=dict)
    # Whether `limit_by` will charge the request.
    deferred: bool = False


class View(NamedTuple):
    """A view's endpoints: those for particular methods, and the one for the rest."""

    by_method: Mapping[str, Endpoint]
    otherwise: Endpoint

    def on(self, method: str) -> Endpoint:
        return self.by_method.get(method, self.otherwise)

    @property
    def is_marked(self) -> bool:
        endpoints = (self.otherwise, *self.by_method.values())
        return any(each.deferred or each.marks != Marks() for each in endpoints)


class _Found(NamedTuple):
    """Marks, and the function, class or object that they were put on."""

    marks: Marks
    carrier: object


class ViewReader:
    """Reads all the views of one app, and keeps a `survey` of where their marks were found."""

    def __init__(self) -> None:
        self.survey = MarkSurvey()
        self._names = BudgetNames()

    def read(self, view: Any, dependant: Any = None) -> View:
        """`dependant` is the root of a FastAPI route's dependencies."""
        chain = list(unwrapped(view))
        cls = class_of(chain)
        label = self._names.of_endpoint(cls or chain[-1])
        if isinstance(chain[-1], Marker):
            self.survey.mistakes.append("an endpoint has @cost with no brackets; write @cost(1)")
        if cls is None:
            general, by_method = self._endpoint(label, [self._marks_of(chain)]), {}
        else:
            general = self._read_class(label, cls, chain)
            by_method = {
                method: self._read_handler(general, cls, method, handler)
                for method, handler in _handlers(chain, cls).items()
            }
            if "GET" in by_method:
                by_method.setdefault("HEAD", by_method["GET"])
        if dependant is not None and self._defers(dependant):
            general = replace(general, deferred=True)
        return View(by_method, general)

    def read_with_handlers(self, view: Any, handlers: Mapping[str, Any]) -> View:
        """For a view that passes each method on to a function of its own."""
        general = self.read(view).otherwise
        by_method = {}
        for method, handler in handlers.items():
            chain = list(unwrapped(handler))
            label = self._names.of_endpoint(chain[-1])
            by_method[method] = self._endpoint(label, [self._marks_of(chain)], general)
        return View(by_method, general)

    def _read_class(self, label: str, cls: type, chain: list[Any]) -> Endpoint:
        """The endpoint for any method: the marks on the class, its view function and dispatcher."""
        self.survey.note_class(cls, is_viewset=any(hasattr(each, "actions") for each in chain))
        dispatchers = [list(unwrapped(getattr(cls, name, None))) for name in _DISPATCHERS]
        on_class, on_view = self._marks_of([cls]), self._marks_of(chain)
        # Flask puts a class's `decorators` on each view function that is made from it.
        listed = [x.marks for x in _listed(cls, "decorators") if isinstance(x, Marker)]
        layers = [on_class, on_view, *map(self._marks_of, dispatchers)]
        of_class = [*listed, *(x.marks for layer in layers if layer is not on_view for x in layer)]
        # A rate that the class declares is one budget, at however many URLs it is served.
        carriers = {text: cls for marks in of_class for text in marks.limits}
        return self._endpoint(label, layers, carriers=carriers)

    def _read_handler(self, general: Endpoint, cls: type, method: str, handler: Any) -> Endpoint:
        chain = list(unwrapped(handler))
        label = f"{general.label}.{getattr(chain[-1], '__name__', method)}"
        # Flask-RESTful applies these to the handler at each call.
        decorators = _listed(cls, "method_decorators", method.lower())
        found = self._marks_of(chain) + _left_by(decorators, handler)
        return self._endpoint(label, [found], general)

    def _marks_of(self, chain: list[Any]) -> list[_Found]:
        """The marks on a callable and on all that it wraps, innermost first."""
        found = []
        for each in reversed(chain):
            if (marks := marks_on(each)) is not None:
                found.append(_Found(marks, each))
            found += _left_by(_django_method_decorators(each), each)
        self.survey.note_served(chain, _merged(found))
        return found

    def _endpoint(
        self,
        label: str,
        layers: list[list[_Found]],
        general: Endpoint | None = None,
        carriers: Mapping[str, object] | None = None,
    ) -> Endpoint:
        """Each layer's marks go over those of the layer before it, and the first over `general`."""
        if not any(layers):
            return general or Endpoint(label)
        marks = general.marks if general else Marks()
        for layer in filter(None, layers):
            marks = _merged(layer).over(marks)
        carriers = dict(carriers or {})
        # functools.wraps copies marks outwards, so the innermost carrier is the real one.
        for found in (each for layer in layers for each in layer):
            carriers = dict.fromkeys(found.marks.limits, found.carrier) | carriers
        owners = {text: self._names.of_rate(text, label, each) for text, each in carriers.items()}
        return Endpoint(label, marks, {**(general.owners if general else {}), **owners})

    def _defers(self, dependant: Any) -> bool:
        found = False
        for each in dependant.dependencies:
            self.survey.note_dependency(each.call)
            found = self._defers(each) or hasattr(each.call, DEFERS) or found
        return found


def _merged(found: list[_Found]) -> Marks:
    marks = Marks()
    for each in found:
        marks = each.marks.beside(marks)
    return marks


def _left_by(decorators: Iterable[Callable[[Any], Any]], carrier: object) -> list[_Found]:
    return [_Found(marks, carrier) for each in decorators for marks in marks_left_by(each)]


def _listed(cls: type, attribute: str, verb: str = "") -> list[Any]:
    """The decorators in a class attribute, which may be a list or a mapping by HTTP method."""
    listed = getattr(cls, attribute, ())
    if isinstance(listed, Mapping):
        listed = listed.get(verb, ())
    return list(listed) if isinstance(listed, list | tuple) else []


def _django_method_decorators(function: object) -> list[Any]:
    """What `method_decorator` applies at each call. It copies only one of several marks."""
    module = function.__globals__.get("__name__") if inspect.isfunction(function) else None
    is_wrapper = module == "django.utils.decorators"
    return list(closure_of(function).get("decorators", ())) if is_wrapper else []


def _handlers(chain: list[Any], cls: type) -> dict[str, Any]:
    """By HTTP method. A REST framework viewset names its handlers in `actions`."""
    actions = next((each.actions for each in chain if getattr(each, "actions", None)), None)
    names = actions if isinstance(actions, Mapping) else {verb: verb for verb in _VERBS}
    return {verb.upper(): getattr(cls, name) for verb, name in names.items() if hasattr(cls, name)}
