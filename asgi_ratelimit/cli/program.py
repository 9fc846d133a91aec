"""The list of commands, and turning whatever goes wrong into a message and an exit code."""

import io
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import wraps
from importlib.metadata import version
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from ..core.errors import ConfigError, StoreUnavailable
from ..runtime.log import logger
from .authoring import hash_key, schema
from .billing import adjust, grant, history
from .budgets import invalidate, peek, reset, usage
from .check import check, routes
from .explain import explain
from .incidents import ban, bans, stats, top, unban
from .output import Failure, Misuse, Report, without_passwords
from .simulate import simulate

_NAME = "asgi-ratelimit"
_INTERRUPTED = 130
_ON_THE_STORE = peek, reset, stats, top, bans, ban, unban, usage, history, grant, adjust, invalidate


def _for_typer(command: Callable[..., None]) -> Callable[..., int]:
    """A command is given a `Report` to fill in, which is then printed.

    Options that several commands take are the fields of a dataclass, such as `PolicyOptions`. Typer
    is shown those fields in place of a parameter of that type.
    """
    report, *others = signature(command).parameters.values()
    groups: dict[str, Any] = {}
    shown: list[Parameter] = []
    for parameter in (*others, report):
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            shown += signature(groups[parameter.name]).parameters.values()
        else:
            shown.append(parameter)

    @wraps(command, assigned=("__name__", "__doc__"))
    def run_command(**given: Any) -> int:
        for name, group in groups.items():
            given[name] = group(*(given.pop(each.name) for each in fields(group)))
        command(**given)
        given["report"].print()
        return 0 if given["report"].ok else Failure.exit_code

    vars(run_command)["__signature__"] = Signature([x.replace(kind=x.KEYWORD_ONLY) for x in shown])
    return run_command


app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for _command in (check, routes, explain, *_ON_THE_STORE, hash_key, schema, simulate):
    # Or a negative amount would be read as an option.
    _settings = {"ignore_unknown_options": _command is adjust}
    app.command(context_settings=_settings)(_for_typer(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("asgi-wsgi-ratelimit"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Check a rate-limit policy, and see or change callers' budgets and bans.

    Exit codes: 0 success, 1 mistakes were found or the store failed, 2 wrong usage.
    """


def run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # The limiter's log speaks of requests being served, and its text is not escaped.
    silence = logging.NullHandler()
    logger.addHandler(silence)
    try:
        program = typer.main.get_command(app)
        code = program.main(arguments or ["--help"], _NAME, standalone_mode=False)
        return int(code or 0) if arguments else Misuse.exit_code
    except (Failure, ConfigError, StoreUnavailable) as error:
        return _fail(error.args, getattr(error, "exit_code", Failure.exit_code), arguments)
    except typer.Abort:
        return _INTERRUPTED
    except Exception as error:
        # The class of a usage error belongs to Click or to Typer, depending on Typer's version.
        if not hasattr(error, "format_message"):
            raise
        return _fail([_usage_message(error)], Misuse.exit_code, arguments)
    finally:
        logger.removeHandler(silence)


def _usage_message(error: Any) -> str:
    message = error.format_message()
    command = getattr(getattr(error, "ctx", None), "command_path", _NAME)
    if "extra argument" in message:  # the message would quote it, and it is often an API key
        message = "too many arguments; put quotes around a value that has spaces"
        if command.endswith("hash-key"):
            message = "too many arguments; send the key to standard input"
    return f"{message.rstrip('.')} (see '{command} --help')"


def _fail(messages: Sequence[str], code: int, arguments: list[str]) -> int:
    report = Report(as_json="--json" in arguments)
    report.errors += map(without_passwords, messages)
    report.print(stderr=True)
    return code
