"""What several commands take: a policy file, and the user's app."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from ..admission.engine import Engine
from ..core.address import parse_address
from ..core.errors import ConfigError, suggest
from ..limiter import Limiter, engine_of
from ..policy.loading import PolicySource
from ..policy.model import Overrides, Policy, check_name
from ..routing.discovery import AppMap
from ..routing.django import configured_limiter, django_order_warnings, is_django, limiter_position
from ..routing.marks import alive, registry
from ..routing.table import IS_LIMITER, inwards
from ..runtime.places import app_of_file
from .output import Failure, Misuse, is_listed_key

PolicyPath = Annotated[
    str, typer.Argument(metavar="POLICY", help="A policy file: TOML, JSON or YAML.")
]
Name = Annotated[str, typer.Argument(metavar="NAME", help="A plan or a named limit.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, also for errors.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")]
StoreOverride = Annotated[
    str | None, typer.Option("--store", metavar="URL", help="In place of the policy's store.")
]
PrefixOverride = Annotated[
    str | None, typer.Option("--prefix", metavar="TEXT", help="In place of the policy's prefix.")
]
AppName = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:APP", help="Import this app and apply its marks."),
]
AppFolder = Annotated[
    str, typer.Option("--app-dir", metavar="FOLDER", help="Where to import the app from.")
]
IsFactory = Annotated[
    bool, typer.Option("--factory", help="APP is a function that returns the app.")
]

# Frames in these places are skipped, to show the line of the user's own code that raised.
_NOT_THE_APP = ("<", __file__, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def load_policy(path: str, store: str | None = None, prefix: str | None = None) -> Policy:
    source = PolicySource(Path(path), Overrides(store, prefix, app=app_of_file(Path(path))))
    try:
        content = source.read()
    except ValueError as error:
        raise Misuse(str(error)) from None
    return source.load(content)


def load_for_name(path: str, store: str | None, prefix: str | None, name: str | None) -> Policy:
    policy = load_policy(path, store, prefix)
    if name is not None:
        check_limit_name(name, policy)
    return policy


def check_limit_name(name: str, policy: Policy) -> None:
    if name not in (*policy.plans, *policy.limits) and is_listed_key(name, policy):
        raise Misuse("NAME is an API key; give a plan or a named limit first")
    try:
        check_name(policy, name)
    except ConfigError as error:
        raise Misuse(*error.args) from None


def check_plan(plan: str | None, policy: Policy) -> None:
    if plan is not None and plan not in policy.plans:
        raise Misuse(f"--plan: unknown plan {plan!r:.60}; {suggest(plan, policy.plans)}")


def checked_address(text: str) -> str:
    if parsed := parse_address(text):
        return parsed.text
    raise Misuse("--ip: expected one IPv4 or IPv6 address, such as 203.0.113.7")


def import_object(name: str, folder: str, expected: str) -> Any:
    module_name, _, attribute = name.removesuffix("()").partition(":")
    if not attribute or module_name.endswith(".py") or not all(module_name.split(".")):
        raise Misuse(f"expected {expected}, not {name!r:.100}")
    if (root := str(Path(folder).absolute())) not in sys.path:
        sys.path.insert(0, root)
    with running_user_code(module_name):
        module = import_module(module_name)
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        known = (each for each in vars(module) if not each.startswith("_"))
        raise Misuse(f"{module_name} has no {attribute!r}; {suggest(attribute, known)}") from None


def import_app(name: str, folder: str, is_factory: bool) -> Any:
    app = import_object(name, folder, "MODULE:APP, such as 'myapp.main:app'")
    if not callable(app):
        raise Misuse(f"{name} is a {type(app).__name__}, not an ASGI or WSGI app")
    if is_factory or name.endswith("()"):
        with running_user_code(name.partition(":")[0]):
            return app()
    return app


def marks_before_importing(name: str) -> list[object]:
    """If a larger program calls the command, what it has marked so far is not the app's."""
    module_name, _, _ = name.partition(":")
    return [] if module_name in sys.modules else alive(registry.unaccounted)


def read_routes(app: Any) -> AppMap:
    with running_user_code("the app's routes"):  # Django imports its URLconf only now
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
def running_user_code(subject: str) -> Iterator[None]:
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
