"""Giving each contender a uvicorn of its own, and commanding it.

Apart, no contender pays for another's threads or garbage, and each can have the redis-py that it
supports. Inside uvicorn, each runs on the event loop that it would have in production, and ours
can be a real worker of a multi-worker server.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tests.support.web_servers import HOST, WebServer, serve

from .setups import InvalidRun, Setup

OLDER_REDIS_PY = Path(sys.prefix) / "peer-redis"
_UVICORN_OPTIONS = ("--lifespan", "off", "--timeout-keep-alive", "3600")


class Host:
    def __init__(self, setup: Setup, server: WebServer) -> None:
        self.setup = setup
        self.server = server
        # One connection throughout, so that every command reaches the same worker.
        self._connection = HTTPConnection(HOST, server.port, timeout=120)

    def ask(self, command: str, *arguments: int) -> Any:
        """Call the method of `Trial` that has this name."""
        self._connection.request("POST", f"/{command}", json.dumps(arguments).encode())
        response = self._connection.getresponse()
        answer = json.load(response)
        if response.status != 200:
            raise InvalidRun(f"{self.setup.label}: {answer}")
        return answer

    def close(self) -> None:
        self._connection.close()


@contextmanager
def hosted(setups: Sequence[Setup]) -> Iterator[list[Host]]:
    """Start each contender, see that it limits, and give every key its first request."""
    with ExitStack() as stack:
        hosts = []
        for setup in setups:
            server = stack.enter_context(
                serve(
                    "uvicorn",
                    f"{__package__}.worker:app",
                    workers=setup.workers,
                    env=_environment(setup),
                    args=_UVICORN_OPTIONS,
                )
            )
            host = stack.enter_context(closing(Host(setup, server)))
            host.ask("warm_up")
            hosts.append(host)
        yield hosts


def _environment(setup: Setup) -> dict[str, str]:
    environment = {"BENCHMARK_SETUP": json.dumps(asdict(setup))}
    if setup.older_redis_py:
        if not OLDER_REDIS_PY.is_dir():
            raise InvalidRun("the peers' redis-py is not installed; run scripts/bench")
        environment["PYTHONPATH"] = str(OLDER_REDIS_PY)
    return environment
