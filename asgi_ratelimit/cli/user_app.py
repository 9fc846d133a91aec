"""Importing the user's app, and finding the limiters in it."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..admission.engine import Engine
from ..core.errors import ConfigError, suggest
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.django import configured_limiter, django_order_warnings, is_django, limiter_position
from ..routing.marks import alive, registry
from ..routing.table import IS_LIMITER, inwards
from .failures import Failure, Misuse

# Frames in these places are skipped, to show the line of the user's own code that raised.
_NOT_THE_APP = ("<", __file__, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def import_app(name: str, folder: str, is_factory: bool) -> Any:
    module_name, _, attribute = name.removesuffix("()").partition(":")
    if not attribute or module_name.endswith(".py") or not all(module_name.split(".")):
        raise Misuse(f"expected MODULE:APP, such as 'myapp.main:app', not {name!r:.100}")
    if (root := str(Path(folder).absolute())) not in sys.path:
        sys.path.insert(0, root)
    with _running_user_code(module_name):
        module = import_module(module_name)
    try:
        app = attrgetter(attribute)(module)
    except AttributeError:
        known = (each for each in vars(module) if not each.startswith("_"))
        raise Misuse(f"{module_name} has no {attribute!r}; {suggest(attribute, known)}") from None
    if not callable(app):
        raise Misuse(f"{name} is a {type(app).__name__}, not an ASGI or WSGI app")
    if is_factory or name.endswith("()"):
        with _running_user_code(module_name):
            return app()
    return app


def marks_before_importing(name: str) -> list[object]:
    """If a larger program calls the command, what it has marked so far is not the app's."""
    module_name, _, _ = name.partition(":")
    return [] if module_name in sys.modules else alive(registry.unaccounted)


def read_routes(app: Any) -> AppMap:
    with _running_user_code("the app's routes"):  # Django imports its URLconf only now
        return AppMap.of(app)


def engines_in(app: Any) -> list[Engine]:
    """From the outside in."""
    found: list[Engine] = []
    for each in inwards(app):
        if hasattr(type(each), IS_LIMITER):
            found.append(engine_of(each.limiter))
        for added in getattr(each, "user_middleware", ()):
            given = (*added.args, *added.kwargs.values()) if hasattr(added.cls, IS_LIMITER) else ()
            found += [engine_of(value) for value in given if isinstance(value, Limiter)]
    if _position_in_django(app) is not None:
        found.append(engine_of(configured_limiter()))
    return list(dict.fromkeys(found))


def order_warnings(app: Any) -> list[str]:
    return [] if _position_in_django(app) is None else django_order_warnings()


def _position_in_django(app: Any) -> int | None:
    return limiter_position() if any(map(is_django, inwards(app))) else None


@contextmanager
def _running_user_code(subject: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # or what it prints would spoil the JSON
            yield
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{subject}.".startswith(f"{error.name}."):
            raise Misuse(
                f"there is no module {subject!r}; run this from the project's folder, or give "
                "--app-dir"
            ) from None
        frames = reversed(traceback.extract_tb(error.__traceback__))
        frame = next((x for x in frames if not x.filename.startswith(_NOT_THE_APP)), None)
        place = f" ({frame.filename}, line {frame.lineno})" if frame else ""
        raise Failure(f"loading {subject} raised {type(error).__name__}: {error}{place}") from None
