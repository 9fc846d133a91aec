"""Reading the marks of the views that an app serves, into an `Endpoint` for each method."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from ..policy.rates import Rate, parse_rates
from .introspection import class_of, closure_of, dotted_name, unwrapped
from .marks import DEFERS, Marker, Marks, alive, marks_on, registry

_DEEPEST_CLOSURE = 3
_VERBS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
_DISPATCHERS = ("dispatch", "dispatch_request", "__call__")


@dataclass(slots=True, eq=False, repr=False)
class Endpoint:
    """What answers one method of one route."""

    label: str
    marks: Marks = field(default=Marks())
    # For each of `marks.limits`, the name of the budget if it turns out to be a rate.
    owners: Mapping[str, str] = field(default_factory=dict)
    # For each of those, the route's name, which callers see and a quota is stored under.
    route_names: dict[str, str] = field(default_factory=dict)
    # Whether `limit_by` will charge the request.
    deferred: bool = False


class RouteMatch(NamedTuple):
    endpoint: Endpoint
    parameters: Mapping[str, str]


class View(NamedTuple):
    """A view's endpoints: those for particular methods, and the one for the rest."""

    by_method: Mapping[str, Endpoint]
    otherwise: Endpoint

    def on(self, method: str) -> Endpoint:
        return self.by_method.get(method, self.otherwise)

    def match(self, method: str, values: Mapping[str, Any]) -> RouteMatch:
        """`values` are the path parameters, as the framework has converted them."""
        return RouteMatch(self.on(method), {name: str(value) for name, value in values.items()})

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return self.otherwise, *self.by_method.values()

    @property
    def is_marked(self) -> bool:
        return any(each.deferred or any(each.marks) for each in self.endpoints)


# Marks, and their carrier: the function, class or object that they were put on.
_Found: TypeAlias = list[tuple[Marks, object]]


class ViewReader:
    """Reads all the views of one app, always in the same order, and notes what they serve."""

    def __init__(self) -> None:
        self.mistakes: list[str] = []
        # By id. Holding the objects keeps their ids from being used again.
        self._served: dict[int, object] = {}
        # The id of each served object, with the signature of the marks that it is served under.
        self._served_under: set[tuple[int, object]] = set()
        self._misplaced: list[tuple[object, str]] = []
        self._namesakes: dict[str, dict[int, object]] = {}
        # A store tells budgets apart by name and period. The value is the mark's carrier.
        self._budgets: dict[tuple[str, int], object] = {}

    def read(self, view: Any, dependant: Any = None) -> View:
        """`dependant` is the root of a FastAPI route's dependencies."""
        chain = list(unwrapped(view))
        cls = class_of(chain)
        label = self._label(cls or chain[-1])
        if isinstance(chain[-1], Marker):
            self.mistakes.append("an endpoint has @cost with no brackets; write @cost(1)")
        if cls is None:
            general, by_method = self._endpoint(label, [self._marks_of(chain)]), {}
        else:
            general = self._read_class(label, cls, chain)
            by_method = self._read_methods(general, cls, chain)
        if dependant is not None and self._defers(dependant):
            general = replace(general, deferred=True)
        return View(by_method, general)

    def read_with_handlers(self, view: Any, handlers: Mapping[str, Any]) -> View:
        """For a view that passes each method on to a function of its own."""
        general = self.read(view).otherwise
        by_method = {}
        for method, handler in handlers.items():
            chain = list(unwrapped(handler))
            label = self._label(chain[-1])
            by_method[method] = self._endpoint(label, [self._marks_of(chain)], general)
        return View(by_method, general)

    def serves(self, target: object) -> bool:
        if id(target) in self._served:
            return True
        if inspect.ismethod(target):  # it carries no mark of its own
            return False
        # An app factory may mark a new wrapper of a shared view for each app that it builds.
        signature = (marks_on(target) or Marks()).signature
        return any((id(each), signature) in self._served_under for each in unwrapped(target))

    def misplaced(self) -> list[tuple[object, str]]:
        """The carriers of marks that were surely meant for this app, but that no request will
        meet, each with the reason. It is no mistake if another app serves one."""
        late_wrappers = [
            (marked, "is on a wrapper made after the route; put the route's decorator on top")
            for marked in alive(registry.unaccounted)
            if any(id(inner) in self._served for inner in unwrapped(marked))
            and not any(map(inspect.ismethod, unwrapped(marked)))  # made for one call of a method
        ]
        return [(x, reason) for x, reason in self._misplaced + late_wrappers if not self.serves(x)]

    def _read_class(self, label: str, cls: type, chain: list[Any]) -> Endpoint:
        """The endpoint for any method: the marks on the class, its view function and dispatcher."""
        self._served.update((id(base), base) for base in cls.__mro__)
        # A viewset's other handlers may belong to other routes, or to none.
        if not any(hasattr(each, "actions") for each in chain):
            reason = "is on a method that handles no HTTP method; mark the class or a handler"
            methods = filter(inspect.isfunction, vars(cls).values())
            self._misplaced += [(each, reason) for each in methods if marks_on(each)]
        on_class, on_view = self._marks_of([cls]), self._marks_of(chain)
        dispatchers = [self._marks_of(list(unwrapped(getattr(cls, x, None)))) for x in _DISPATCHERS]
        # Flask puts a class's `decorators` on each view function that is made from it.
        of_class = [x.marks for x in _listed(cls, "decorators") if isinstance(x, Marker)]
        of_class += [marks for layer in (on_class, *dispatchers) for marks, _ in layer]
        # A rate that the class declares is one budget, at however many URLs it is served.
        carriers = {text: cls for marks in of_class for text in marks.limits}
        return self._endpoint(label, [on_class, on_view, *dispatchers], carriers=carriers)

    def _read_methods(self, general: Endpoint, cls: type, chain: list[Any]) -> dict[str, Endpoint]:
        # A REST framework viewset names its handlers in `actions`.
        actions = next((each.actions for each in chain if getattr(each, "actions", None)), None)
        names = actions if isinstance(actions, Mapping) else {verb: verb for verb in _VERBS}
        by_method = {}
        for verb, name in names.items():
            if layers := list(unwrapped(getattr(cls, name, None))):
                label = f"{general.label}.{getattr(layers[-1], '__name__', verb.upper())}"
                # Flask-RESTful applies these to the handler at each call.
                decorators = _listed(cls, "method_decorators", verb.lower())
                found = self._marks_of(layers) + _left_by(decorators, layers[0])
                by_method[verb.upper()] = self._endpoint(label, [found], general)
        if "GET" in by_method:
            by_method.setdefault("HEAD", by_method["GET"])
        return by_method

    def _marks_of(self, chain: list[Any]) -> _Found:
        """The marks on a callable that is served, and on all that it wraps, innermost first."""
        found: _Found = []
        for each in reversed(chain):
            if (marks := marks_on(each)) is not None:
                found.append((marks, each))
            found += _left_by(_django_method_decorators(each), each)
        self._served.update((id(each), each) for each in chain)
        self._served_under.update((id(each), _merged(found).signature) for each in chain)
        if chain:
            self._note_hidden_marks(chain[-1], _DEEPEST_CLOSURE)
        return found

    def _note_hidden_marks(self, function: Any, depth: int) -> None:
        reason = "is hidden by a decorator that lacks functools.wraps; put the mark above it"
        for inner in filter(inspect.isfunction, closure_of(function).values()):
            if not marks_on(inner):
                if depth:
                    self._note_hidden_marks(inner, depth - 1)
            elif not _is_in_scope(inner, function):
                self._misplaced.append((inner, reason))

    def _defers(self, dependant: Any) -> bool:
        found = False
        for each in dependant.dependencies:
            if isinstance(each.call, Marker):
                self.mistakes.append("a mark is inside Depends(); make it the endpoint's decorator")
            elif marks_on(each.call):
                self._misplaced.append((each.call, "is on a dependency; move it to the endpoint"))
            found = self._defers(each) or hasattr(each.call, DEFERS) or found
        return found

    def _endpoint(
        self,
        label: str,
        layers: list[_Found],
        general: Endpoint | None = None,
        carriers: Mapping[str, object] | None = None,
    ) -> Endpoint:
        """Each layer's marks go over those of the layer before it, and the first over `general`."""
        general, carriers = general or Endpoint(label), dict(carriers or {})
        marks = general.marks
        for layer in filter(None, layers):
            marks = _merged(layer).over(marks)
            # functools.wraps copies marks outwards, so the innermost carrier is the real one.
            for found, carrier in layer:
                carriers = dict.fromkeys(found.limits, carrier) | carriers
        owners = {text: self._owner(text, label, carrier) for text, carrier in carriers.items()}
        return Endpoint(label, marks, {**general.owners, **owners}) if any(layers) else general

    def _label(self, target: object) -> str:
        """Its dotted name. Later functions or classes with the same one get `#2`, `#3`..."""
        target = getattr(target, "__func__", target)
        name = dotted_name(target)
        namesakes = self._namesakes.setdefault(name, {})
        namesakes[id(target)] = target
        position = list(namesakes).index(id(target))
        return f"{name}#{position + 1}" if position else name

    def _owner(self, rate: str, label: str, carrier: object) -> str:
        """The endpoint's label, with `@2`, `@3`... if another carrier already has that budget.

        Two separately marked results of `Page.as_view()` are two carriers with one name.
        """
        periods = [each.period for each in rates_in(rate)]
        name, numbers = label, count(2)
        while any(self._budgets.get((name, period), carrier) is not carrier for period in periods):
            name = f"{label}@{next(numbers)}"
        self._budgets.update({(name, period): carrier for period in periods})
        return name


def rates_in(text: str) -> list[Rate]:
    """Of a `@limit`. Empty for a named limit, or for a mistake, which validation reports."""
    try:
        return parse_rates(text)
    except ValueError:
        return []


def _merged(found: _Found) -> Marks:
    return reduce(lambda inner, outer: outer.beside(inner), (marks for marks, _ in found), Marks())


def _left_by(decorators: Iterable[Callable[[Any], Any]], carrier: object) -> _Found:
    """What these will mark a view with, when its framework applies them at each call."""
    found: list[Marks] = []
    for decorator in decorators:

        def placeholder(*arguments: object, **options: object) -> None:
            pass

        layers = [placeholder]
        with suppress(Exception):  # it works only in a request, and any mark in it is reported then
            layers[:0] = unwrapped(decorator(placeholder))
        found += [marks for each in reversed(layers) if (marks := marks_on(each))]
        registry.account_for(layers)
    registry.per_call.update(*(marks.signature for marks in found))
    return [(marks, carrier) for marks in found]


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


def _is_in_scope(inner: Any, outer: Any) -> bool:
    """Whether `inner` is a helper defined beside `outer`, and not a decorator's argument."""
    scope, _, _ = inner.__code__.co_qualname.rpartition(".")
    outer_scope, _, _ = outer.__code__.co_qualname.rpartition(".")
    is_called_by_name = inner.__code__.co_name in outer.__code__.co_freevars
    is_enclosing = outer_scope == scope or (is_called_by_name and outer_scope.startswith(scope))
    return bool(scope and is_enclosing and inner.__globals__ is outer.__globals__)
