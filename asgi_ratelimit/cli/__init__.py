"""The `asgi-ratelimit` command."""

import sys
from collections.abc import Sequence

from ..core.errors import install_hint


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    try:
        from .program import run
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("rich", "typer"):
            raise
        print(f"asgi-ratelimit: {install_hint('cli')}", file=sys.stderr)
        return 2
    return run(list(sys.argv[1:] if arguments is None else arguments))
