"""Reading the marks of a view, whatever it is wrapped in and whichever framework it is for."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple

from .marks import Marker, Marks, marks_on, registry

# The attribute that tells `limit_by`'s dependency from others.
DEFERS: Final = "_ratelimit_defers"

_VERBS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
_DISPATCHERS = ("dispatch", "dispatch_request", "__call__")
_DEEPEST = 20


@dataclass(frozen=True, slots=True, eq=False)
class Endpoint:
    """What answers one method of one route."""

    label: str
    marks: Marks = field(default_factory=Marks)
    # For each of `marks.limits`, the name of the budget if it turns out to be a rate.
    owners: Mapping[str, str] = field(default_factory=dict)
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
        return any(
            e.deferred or e.marks != Marks() for e in (self.otherwise, *self.by_method.values())
        )


class ViewReader:
    """Reads all the views of one app, and then knows which marks were never reached."""

    def __init__(self) -> None:
        self._named: dict[str, list[object]] = {}
        self._reached: dict[int, object] = {}
        self._served_with: set[tuple[int, object]] = set()
        self._suspects: list[tuple[object, str]] = []
        self._mistakes: list[str] = []

    def read(self, view: Any, dependant: Any = None) -> View:
        chain = list(_unwrapped(view))
        cls = _class_of(chain)
        label = self._name(cls or chain[-1])
        if isinstance(chain[-1], Marker):
            self._mistakes.append("an endpoint has @cost with no brackets; write @cost(1)")
        general = self._layer(chain, label, None)
        by_method = {}
        if cls is not None:
            general = self._layer(chain, label, self._layer([cls], label, None))
            for name in _DISPATCHERS:
                general = self._layer(list(_unwrapped(getattr(cls, name, None))), label, general)
            for method, handler in _handlers(chain, cls).items():
                handler_chain = list(_unwrapped(handler))
                name = f"{label}.{getattr(handler_chain[-1], '__name__', method)}"
                by_method[method] = self._layer(handler_chain, name, general)
            self._suspect_methods(cls, chain)
        if dependant is not None and self._defers(dependant):
            general = Endpoint(label, general.marks, general.owners, deferred=True)
        return View(by_method, general)

    def note_mistake(self, mistake: str) -> None:
        self._mistakes.append(mistake)

    def strays(self) -> list[str]:
        """Marks that were surely meant for one of these views, but that no request will meet."""
        suspects = list(self._suspects)
        for marked in list(registry.marked):
            chain = list(_unwrapped(marked))
            # Django's method_decorator marks a new wrapper of the bound method at each call.
            if any(isinstance(each, partial) and inspect.ismethod(each.func) for each in chain):
                continue
            # An app factory marks a new wrapper of a shared view for each app that it builds.
            shape = _shape(marks_on(marked))
            if any((id(inner), shape) in self._served_with for inner in chain[1:]):
                continue
            if any(id(inner) in self._reached for inner in chain[1:]):
                suspects.append(
                    (
                        marked,
                        "is on a wrapper made after the route; put the route's decorator on top",
                    )
                )
        found = (
            f"{_label(x)}: its mark {why}" for x, why in suspects if id(x) not in self._reached
        )
        return list(dict.fromkeys((*self._mistakes, *found)))

    def _layer(self, chain: list[Any], label: str, general: Endpoint | None) -> Endpoint:
        self._reached.update((id(each), each) for each in chain)
        # functools.wraps copies marks outwards, so merging must not count one twice.
        marks = None
        for each in reversed(chain):
            if (own := marks_on(each)) is not None:
                marks = own if marks is None else own.beside(marks)
        if chain:
            self._suspect_closure(chain[-1])
        if marks is None:
            return general or Endpoint(label)
        self._served_with.update((id(each), _shape(marks)) for each in chain)
        owners = dict.fromkeys(marks.limits, label)
        if general is None:
            return Endpoint(label, marks, owners)
        return Endpoint(label, marks.over(general.marks), {**general.owners, **owners})

    def _name(self, owner: object) -> str:
        """The same in every worker, and different for two functions from one factory."""
        owner = getattr(owner, "__func__", owner)
        label = _label(owner)
        namesakes = self._named.setdefault(label, [])
        ordinal = next((i for i, each in enumerate(namesakes) if each is owner), len(namesakes))
        if ordinal == len(namesakes):
            namesakes.append(owner)
        return f"{label}#{ordinal + 1}" if ordinal else label

    def _defers(self, dependant: Any) -> bool:
        found = False
        for each in dependant.dependencies:
            if isinstance(each.call, Marker):
                self._mistakes.append(
                    "a mark is inside Depends(); make it the endpoint's decorator"
                )
            elif marks_on(each.call):
                self._suspects.append((each.call, "is on a dependency; move it to the endpoint"))
            found = self._defers(each) or hasattr(each.call, DEFERS) or found
        return found

    def _suspect_closure(self, function: Any, depth: int = 3) -> None:
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):
                inner = cell.cell_contents
                if inspect.isfunction(inner) and marks_on(inner):
                    why = (
                        "is hidden by a decorator that lacks functools.wraps; put the mark above it"
                    )
                    self._suspects.append((inner, why))
                elif inspect.isfunction(inner) and depth:
                    self._suspect_closure(inner, depth - 1)

    def _suspect_methods(self, cls: type, chain: list[Any]) -> None:
        if not any(hasattr(each, "actions") for each in chain):  # a viewset may leave some unrouted
            why = "is on a method that handles no HTTP method; mark the class or a handler"
            self._suspects += [
                (x, why) for x in vars(cls).values() if inspect.isfunction(x) and marks_on(x)
            ]


def _shape(marks: Marks | None) -> object:
    """Without the amounts, since a factory makes its cost functions anew."""
    return marks and (frozenset(marks.costs), marks.exempt, frozenset(marks.limits))


def _unwrapped(target: Any) -> Iterator[Any]:
    """The target, and then whatever each layer wraps."""
    for _ in range(_DEEPEST):
        if target is None:
            return
        yield target
        if isinstance(target, partial):
            target = target.func
        elif inspect.ismethod(target):
            target = target.__func__
        elif inspect.isfunction(target) and target.__module__ == "rest_framework.decorators":
            target = inspect.getclosurevars(target).nonlocals.get("func")  # @api_view
        else:
            target = getattr(target, "__wrapped__", None)


def _class_of(chain: list[Any]) -> type | None:
    for each in chain:
        for cls in (each, getattr(each, "view_class", None), getattr(each, "cls", None)):
            if isinstance(cls, type):
                return cls
    return None if inspect.isroutine(chain[-1]) else type(chain[-1])


def _handlers(chain: list[Any], cls: type) -> dict[str, Any]:
    actions = next((each.actions for each in chain if getattr(each, "actions", None)), None)
    names = actions if isinstance(actions, Mapping) else {verb: verb for verb in _VERBS}
    handlers = {
        verb.upper(): getattr(cls, name) for verb, name in names.items() if hasattr(cls, name)
    }
    if "GET" in handlers:
        handlers.setdefault("HEAD", handlers["GET"])
    return handlers


def _label(target: object) -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    module = str(getattr(named, "__module__", "")).replace("__mp_main__", "__main__")
    qualname = str(getattr(named, "__qualname__", ""))
    if qualname.endswith("WrappedAPIView"):
        qualname = getattr(named, "__name__", qualname)
    return f"{module}.{qualname.replace('<locals>.', '')}"
