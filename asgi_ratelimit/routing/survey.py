"""Which marked objects the routes of one app serve, and which they come close to but miss."""

import inspect
from typing import Any, NamedTuple

from .marks import Marker, Marks, alive, marks_on, registry
from .wrappers import closure_of, dotted_name, unwrapped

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
