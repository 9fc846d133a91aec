"""The targets, the process that one runs in, and how bytes become what a parser takes."""

import re
import resource
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

# The module that holds each target. Only the fuzzing process imports it, to instrument it.
SUBJECTS = {
    "rates": "policies",
    "policy_files": "policies",
    "policy_values": "policies",
    "store_urls": "store_urls",
    "forwarded": "requests",
    "headers": "requests",
    "paths": "routes",
    "access_logs": "access_logs",
    "reply_stream": "replies",
    "reply_values": "replies",
    "topology": "replies",
    "retry_after": "replies",
}
# A policy may name any variable, and its value must not end up in a finding.
ENVIRONMENT = {"PYTHONHASHSEED": "0"}

_MOST_MEMORY = 2 * 2**30
_NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostby", "socket.send")
_RUN = re.compile(rb"(.)\x7f", re.DOTALL)
_RUN_LENGTH = 4400

# After any byte, stands for a run of it that is longer than `int` will read.
STRETCH = b"\x7f"


class Target(NamedTuple):
    # Raises if the product breaks a promise on this input.
    check: Callable[[bytes], None]
    # Inputs to start from, and pieces to splice into them.
    seeds: list[bytes]
    words: list[bytes]


def load(name: str) -> Target:
    return import_module(f"{__package__}.{SUBJECTS[name]}").TARGETS[name]


def confine() -> None:
    """Bound this process's memory, and keep it off the network. Neither can be undone."""
    sys.addaudithook(_forbid_network)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))


def _forbid_network(event: str, arguments: tuple[object, ...]) -> None:
    """Inputs are full of made-up hosts, and none may ever be contacted."""
    if event.startswith(_NETWORK_EVENTS):
        raise SystemExit(f"a target tried to use the network ({event})")


def stretched(data: bytes) -> bytes:
    """Mutation alone hardly ever grows a field to thousands of bytes."""
    return _RUN.sub(lambda found: found[1] * _RUN_LENGTH, data, count=2)


def text_of(data: bytes) -> str:
    """Bad bytes become lone surrogates, as they do in `os.environ`."""
    return stretched(data).decode("utf-8", "surrogateescape")


def words(text: str, *others: bytes) -> list[bytes]:
    return [*(word.encode() for word in text.split()), *others, STRETCH]
