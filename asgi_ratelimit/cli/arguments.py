"""What several commands take: a policy file, and the user's app."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..admission.engine import Engine
from ..core.address import parse_address
from ..core.caller import api_key_digest
from ..core.errors import ConfigError, suggest
from ..limiter import Limiter, engine_of
from ..policy.loading import PolicySource
from ..policy.model import Overrides, Policy, check_name
from ..routing.discovery import AppMap
from ..routing.django import configured_limiter, is_django, limiter_position
from ..routing.table import IS_LIMITER, inwards, layers
from ..runtime.places import app_of_file
from .output import Failure, Misuse, as_misuse

PolicyPath = Annotated[str, Argument(metavar="POLICY", help="A policy file: TOML, JSON or YAML.")]
Store = Annotated[str | None, Option(metavar="URL", help="In place of the policy's store.")]
Prefix = Annotated[str | None, Option(metavar="TEXT", help="In place of the policy's prefix.")]
AppFolder = Annotated[
    str, Option("--app-dir", metavar="FOLDER", help="Where to import the app from.")
]
IsFactory = Annotated[bool, Option("--factory", help="APP is a function that returns the app.")]
# Frames in these places are skipped, to show the line of the user's own code that raised.
_NOT_THE_APP = ("<", __file__, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


@dataclass
class PolicyOptions:
    path: PolicyPath
    store: Store = None
    prefix: Prefix = None

    def load(self) -> Policy:
        path = Path(self.path)
        source = PolicySource(path, Overrides(self.store, self.prefix, app=app_of_file(path)))
        with as_misuse():
            content = source.read()
        return source.load(content)


@dataclass
class AppOptions:
    app: Annotated[
        str | None, Option(metavar="MODULE:APP", help="Import this app and apply its marks.")
    ] = None
    folder: AppFolder = "."
    is_factory: IsFactory = False

    def load(self) -> Any:
        """None if no app is named."""
        if self.app is None:
            return None
        app = _import_object(self.app, self.folder, "MODULE:APP, such as 'myapp.main:app'")
        if not callable(app):
            raise Misuse(f"{self.app} is a {type(app).__name__}, not an ASGI or WSGI app")
        with running_user_code(self.app.partition(":")[0]):
            return app() if self.is_factory or self.app.endswith("()") else app


def check_limit_name(name: str, policy: Policy) -> None:
    if name not in (*policy.plans, *policy.limits) and api_key_digest(name) in policy.api_keys:
        raise Misuse("NAME is an API key; give a plan or a named limit first")
    with as_misuse():
        check_name(policy, name)


def check_plan(plan: str | None, policy: Policy) -> None:
    if plan is not None and plan not in policy.plans:
        raise Misuse(f"--plan: unknown plan {plan!r:.60}; {suggest(plan, policy.plans)}")


def checked_address(text: str) -> str:
    if parsed := parse_address(text):
        return parsed.text
    raise Misuse("--ip: expected one IPv4 or IPv6 address, such as 203.0.113.7")


def _import_object(name: str, folder: str, expected: str) -> Any:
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


def import_limiter(name: str, folder: str) -> Engine:
    found = _import_object(name, folder, "MODULE:LIMITER, such as 'myapp.main:limiter'")
    if isinstance(found, Limiter):
        return engine_of(found)
    if not callable(found) or len(engines := engines_in(found)) != 1:
        raise Misuse(
            f"{name} is a {type(found).__name__}, and not a Limiter or an app with just one; name "
            "the limiter, as in --app myapp.main:limiter"
        )
    return engines[0]


def read_routes(app: Any) -> AppMap:
    with running_user_code("the app's routes"):  # Django imports its URLconf only now
        return AppMap.of(app)


def engines_in(app: Any) -> list[Engine]:
    """From the outside in."""
    # Litestar passes each request to its `asgi_handler`, which leads back to the app.
    ours = (x for x in layers(getattr(app, "asgi_handler", app)) if hasattr(x.cls, IS_LIMITER))
    found = [engine_of(x) for layer in ours for x in layer.arguments if isinstance(x, Limiter)]
    if has_django_middleware(app):
        found.append(engine_of(configured_limiter()))
    return list(dict.fromkeys(found))


def has_django_middleware(app: Any) -> bool:
    return any(map(is_django, inwards(app))) and limiter_position() is not None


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
