"""The list of commands, and turning whatever goes wrong into a message and an exit code."""

import io
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from ..core.errors import ConfigError
from ..runtime.log import logger
from .authoring import hash_key, schema
from .billing import adjust, grant, history
from .budgets import invalidate, peek, reset, stats, usage
from .check import check, routes
from .explain import explain
from .incidents import ban, bans, top, unban
from .output import Failure, Misuse, print_json, say, without_passwords
from .simulate import simulate

_NAME = "asgi-ratelimit"
_INTERRUPTED = 130

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for _command in (
    check,
    routes,
    explain,
    peek,
    reset,
    stats,
    top,
    bans,
    ban,
    unban,
    usage,
    history,
    grant,
    adjust,
    invalidate,
    hash_key,
    schema,
    simulate,
):
    # Or a negative amount would be read as an option.
    app.command(context_settings={"ignore_unknown_options": _command is adjust})(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(version("asgi-wsgi-ratelimit"))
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
        code = typer.main.get_command(app).main(
            arguments or ["--help"], _NAME, standalone_mode=False
        )
        return int(code or 0) if arguments else Misuse.exit_code
    except Failure as failure:
        return _fail(failure.args, failure.exit_code, arguments)
    except ConfigError as error:
        return _fail(error.args, Failure.exit_code, arguments)
    except typer.Abort:
        return _INTERRUPTED
    except Exception as error:
        # The class of a usage error belongs to Click or to Typer, depending on Typer's version.
        if not hasattr(error, "format_message"):
            raise
        return _fail([_usage_message(error)], Misuse.exit_code, arguments)
    finally:
        logger.removeHandler(silence)


def _usage_message(error: Exception) -> str:
    message: str = error.format_message()  # type: ignore[attr-defined]
    command = getattr(getattr(error, "ctx", None), "command_path", _NAME)
    if "extra argument" in message:  # the message would quote it, and it is often an API key
        message = "too many arguments; " + (
            "send the key to standard input"
            if command.endswith("hash-key")
            else "put quotes around a value that has spaces"
        )
    return f"{message.rstrip('.')} (see '{command} --help')"


def _fail(messages: Sequence[str], code: int, arguments: list[str]) -> int:
    errors = [without_passwords(message) for message in messages]
    if "--json" in arguments:
        print_json({"ok": False, "errors": errors, "warnings": [], "notes": []})
    else:
        for message in errors:
            say(message, label="error", stderr=True)
    return code
