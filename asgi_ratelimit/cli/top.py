"""`top`: the callers with the most requests, once or as a live table."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Annotated, Any, Final

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from ..admission.engine import Engine
from ..core.caller import escaped, readable_name
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from ..stores.shared import MINUTES
from .advice import switch_warnings
from .arguments import AsJson, PolicyPath, PrefixOverride, StoreOverride, load_policy
from .connection import live_engine
from .output import Cell, Remarks, conclude, console, print_table, say, table_of, without_passwords

_REFRESH_SECONDS: Final = 2
_HEADINGS: Final = ("Caller", "Allowed", "Denied")


class By(StrEnum):
    denied = "denied"
    allowed = "allowed"


def top(
    path: PolicyPath,
    count: Annotated[
        int, typer.Option("-n", "--count", metavar="N", min=1, help="How many callers to show.")
    ] = 10,
    by: Annotated[By, typer.Option("--by", help="The requests to rank them by.")] = By.denied,
    watch: Annotated[
        bool, typer.Option("--watch", help=f"Refresh every {_REFRESH_SECONDS} s until Ctrl-C.")
    ] = False,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show the callers with the most denied requests in about the last ten minutes."""
    policy = load_policy(path, store, prefix)
    remarks = Remarks(warnings=switch_warnings(policy))
    about = {"store": policy.store.url.shown, "prefix": policy.store.prefix, "by": by.value}
    with live_engine(policy) as engine:
        read = partial(_callers, engine, count, by)
        answer = about | {"callers": read()}
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(_updates({"ok": True, **answer, **vars(remarks)}, read), as_json)
            return
    conclude(answer, _show, remarks, as_json=as_json)


def _callers(engine: Engine, count: int, by: By) -> list[dict[str, Any]]:
    found = run_blocking(engine.start().activity.top(BLOCKING, count, by.value, insist=True))
    return [
        {
            "caller": readable_name(each.caller, engine.policy.who(each.caller)),
            "allowed": each.allowed,
            "denied": each.denied,
        }
        for each in found
    ]


def _updates(first: dict[str, Any], read: Callable[[], object]) -> Iterator[Mapping[str, Any]]:
    """Endless. An outage is one more thing to watch, so it is shown and does not end them."""
    yield first
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            yield first | {"callers": read()}
        except StoreError as error:
            message = without_passwords(f"cannot use {first['store']}: {error}")
            yield first | {"ok": False, "callers": [], "errors": [message]}


def _watch(updates: Iterator[Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        for answer in updates:
            print(json.dumps(answer), flush=True)
    elif sys.stdout.isatty():
        with Live(console=console(), auto_refresh=False) as live:
            for answer in updates:
                lines = (Text(escaped(line)) for line in _status(answer))
                table = table_of(_HEADINGS, _rows(answer))
                live.update(Group(*lines, Text(), table), refresh=True)
    else:
        for answer in updates:
            for line in _status(answer):
                say(line)
            print_table(_HEADINGS, _rows(answer))
            say("")


def _status(answer: Mapping[str, Any]) -> list[str]:
    """The lines above a table that is being watched."""
    latest = f"error: {answer['errors'][0]}" if answer["errors"] else _title(answer)
    return [
        f"{time.strftime('%H:%M:%S')}  {latest}",
        *(f"warning: {x}" for x in answer["warnings"]),
    ]


def _show(answer: Mapping[str, Any]) -> None:
    say(_title(answer))
    print_table(_HEADINGS, _rows(answer))


def _title(answer: Mapping[str, Any]) -> str:
    return (
        f"{'Most' if answer['callers'] else 'No'} requests {answer['by']} in the last {MINUTES} "
        f"minutes, under the prefix {answer['prefix']}"
    )


def _rows(answer: Mapping[str, Any]) -> list[tuple[Cell, ...]]:
    return [(each["caller"], each["allowed"], each["denied"]) for each in answer["callers"]]
