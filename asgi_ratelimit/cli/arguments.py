"""The arguments that several commands share, and reading them."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.address import parse_address
from ..core.errors import ConfigError, suggest
from ..policy.loading import PolicySource
from ..policy.model import Overrides, Policy
from ..policy.names import check_name
from ..runtime.apps import app_of_file
from .failures import Misuse
from .redaction import is_listed_key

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


def load_policy(path: str, store: str | None = None, prefix: str | None = None) -> Policy:
    source = PolicySource(Path(path), Overrides(store, prefix, app=app_of_file(Path(path))))
    try:
        content = source.read()
    except ValueError as error:
        raise Misuse(str(error)) from None
    return source.load(content)


def load_for_name(path: str, store: str | None, prefix: str | None, name: str | None) -> Policy:
    policy = load_policy(path, store, prefix)
    if name and name not in (*policy.plans, *policy.limits) and is_listed_key(name, policy):
        raise Misuse("NAME is an API key; give a plan or a named limit first")
    try:
        if name is not None:
            check_name(policy, name)
    except ConfigError as error:
        raise Misuse(*error.args) from None
    return policy


def check_plan(plan: str | None, policy: Policy) -> None:
    if plan is not None and plan not in policy.plans:
        raise Misuse(f"--plan: unknown plan {plan!r:.60}; {suggest(plan, policy.plans)}")


def checked_address(text: str) -> str:
    if parsed := parse_address(text):
        return parsed.text
    raise Misuse("--ip: expected one IPv4 or IPv6 address, such as 203.0.113.7")
