"""A throttle's key and amounts, worked out from the arguments of the throttled call."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Final

_HAS_A_NAME: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def from_arguments(given: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """What gives the value of `given`, when called with the arguments of a call to `function`.

    If `given` names only parameters of `function`, it gets just those, with their defaults.
    """
    if not callable(given):
        return lambda *args, **kwargs: given
    with_all: Callable[..., Any] = given
    try:
        wanted, offered = _signature(given).parameters, _signature(function)
    except (ValueError, TypeError):  # a built-in may have no signature
        return with_all
    if not all(x.kind in _HAS_A_NAME and x.name in offered.parameters for x in wanted.values()):
        return with_all

    def with_those_named(*args: Any, **kwargs: Any) -> Any:
        call = offered.bind(*args, **kwargs)
        call.apply_defaults()
        return given(**{name: call.arguments[name] for name in wanted})

    return with_those_named


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator may add or drop arguments, so the function that it wraps is no guide."""
    if sys.version_info >= (3, 14):  # which would evaluate annotations that are not defined yet
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    return inspect.signature(function, follow_wrapped=False)
