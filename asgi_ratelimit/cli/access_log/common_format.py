"""Lines in the common and combined formats of Apache, nginx and gunicorn."""

import re

from ...core.address import parse_address
from .record import LoggedRequest, Unreadable, split_request_line
from .times import read_time

_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_LINE = re.compile(
    rf'([^\[]*+(?:\[[0-9a-fA-F:.]++\][^\[]*+)?)\[([^\]]++)\]\s++"({_QUOTED})"\s++(\d{{3}}|-)(?!\S)'
    # The size, the referrer and the agent, then the X-Forwarded-For that nginx's default adds.
    rf'(?:\s++\S++\s++"{_QUOTED}"\s++"{_QUOTED}"\s++"([0-9a-fA-F:., \[\]]++)")?'
)
_UNAUTHORIZED = 401


def read_common(line: str) -> LoggedRequest:
    found = _LINE.match(line)
    if found is None:
        if line == "[" or line.startswith("[{"):
            raise Unreadable("it starts a JSON array; give one object a line, as jq -c '.[]' does")
        raise Unreadable("it is not in the common, combined or JSON Lines format")
    start, time, request, status_text, forwarded = found.groups()
    address, user = _address_and_user(start.split())
    method, target = split_request_line(request)
    if forwarded and not parse_address(forwarded.rpartition(",")[2]):  # a duration, say
        forwarded = None
    status = 0 if status_text == "-" else int(status_text)
    return LoggedRequest(
        read_time(time),
        method,
        target,
        address,
        status,
        # Servers log the name that a client claims, even when they reject it.
        None if user in ("-", '""') or status == _UNAUTHORIZED else user,
        [(b"x-forwarded-for", forwarded.encode())] if forwarded else (),
    )


def _address_and_user(words: list[str]) -> tuple[str | None, str]:
    """From `ADDRESS IDENT USER`, which may follow a virtual host or a syslog heading."""
    if len(words) == 2:  # gunicorn on a Unix socket
        words = ["-", *words]
    if len(words) < 3:
        raise Unreadable("it does not start with an address and two more fields")
    position = 0
    if len(words) > 3:
        candidates = [i for i in range(len(words) - 2) if parse_address(words[i].rstrip(","))]
        # A list of forwarded addresses starts with the client's.
        listed = [i for i in candidates if words[i].endswith(",")]
        position = candidates[-1] if candidates else len(words) - 3
        words[position] = words[listed[0] if listed else position].rstrip(",")
    address = words[position]
    return None if address in ("-", "unix:") else address, " ".join(words[position + 2 :])
