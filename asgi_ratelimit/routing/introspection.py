"""Looking inside a view or an app, without importing its framework."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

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
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def inherits_from(cls: object, module: str) -> bool:
    """Whether one of its bases is from that module or package, which need not be imported."""
    bases = getattr(cls, "__mro__", ())
    return any(f"{base.__module__}.".startswith(f"{module}.") for base in bases)


def is_a(cls: object, name: str) -> bool:
    """Whether it, or one of its bases, is a class of that name."""
    return any(base.__name__ == name for base in getattr(cls, "__mro__", ()))


def litestar_function(handler: Any) -> Any:
    """The function that a Litestar route handler calls. None for anything else."""
    if not inherits_from(type(handler), "litestar.handlers.base"):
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
