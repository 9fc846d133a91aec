"""Lines in the common and combined formats of Apache, nginx and gunicorn."""

import re
from functools import lru_cache

from ...core.address import parse_address
from .client import LoggedClient, forwarded_header, read_client
from .record import LoggedRequest, Unreadable, accepted_user, split_request_line
from .times import read_time

_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_LINE = re.compile(
    # The start runs up to the first brackets that a quote follows, which hold the time.
    r'(?P<start>(?:[^\[]++|\[(?![^\[\]]++\]\s++"))*+)\[(?P<time>[^\]]++)\]'
    rf'\s++"(?P<request>{_QUOTED})"\s++(?P<status>\d{{3}}|-)(?!\S)'
    # The size, the referrer and the agent, then the X-Forwarded-For that nginx's default adds.
    rf'(?:\s++\S++\s++"{_QUOTED}"\s++"{_QUOTED}"\s++"(?P<forwarded>{_QUOTED})")?'
)
# `PEER (FORWARDED)` is a usual Apache format, and `PEER - [FORWARDED]` one of ingress-nginx's.
_PEER_AND_FORWARDED = re.compile(r"(?P<peer>[^ ,]++) (?:\((?P<round>.*)\)|- \[(?P<square>.*)\])")
_VIRTUAL_HOST = re.compile(r"(?P<host>[\w.*-]++|\[[\w:.]++\])(?P<port>:\d++)? (?![(,]|- )")
_IDENT = re.compile(r"[\w.@-]++")
_UNCLEAR = "the fields before its time are not a client, an ident and a user"


def read_common(line: str) -> LoggedRequest:
    found = _LINE.match(line)
    if found is None:
        raise Unreadable(_why_not(line))
    start, time, request, status_text, forwarded = found.groups()
    (peer, headers), user = _client_and_user(start)
    method, target = split_request_line(request)
    # Other formats put something else after the agent, such as a duration.
    if forwarded and not headers and parse_address(forwarded.rpartition(",")[-1]):
        headers = forwarded_header(forwarded)
    status = 0 if status_text == "-" else int(status_text)
    user = accepted_user(user, status)
    return LoggedRequest(read_time(time), method, target, peer, status, user, headers)


def _why_not(line: str) -> str:
    if line == "[" or line.startswith("[{"):
        return "it starts a JSON array; give one object a line, as jq -c '.[]' does"
    if re.match(r"[\d-]{10}\t", line):
        return "it looks like CloudFront's, but no #Fields line comes before it"
    return "it is not in the common, combined, JSON Lines, ALB, CloudFront or Envoy format"


@lru_cache(maxsize=1024)
def _client_and_user(start: str) -> tuple[LoggedClient, str | None]:
    """From `CLIENT IDENT USER`. The client and the user may each be several words."""
    words = start.split()
    match words:
        case [client, "-", "-"]:
            return read_client(client.strip('"'), is_certain=True), None
        case ["-", user]:  # gunicorn on a Unix socket logs an empty client
            return LoggedClient(None), _user([user])
        case [_, "-", forwarded, _, _, *_] if forwarded.startswith("["):
            earliest = 3  # this first dash is part of `PEER - [FORWARDED]`
        case [_, _, _, *_]:
            earliest = 1
        case _:
            raise Unreadable(_UNCLEAR)
    # The ident is nearly always a dash, which then shows where the user begins.
    ident = words.index("-", earliest) if "-" in words[earliest:-1] else len(words) - 2
    if not _IDENT.fullmatch(words[ident]) or parse_address(words[ident]):
        raise Unreadable(_UNCLEAR)
    field = " ".join(words[:ident])
    return _client(field, is_certain=words[ident] == "-"), _user(words[ident + 1 :])


def _client(field: str, *, is_certain: bool) -> LoggedClient:
    text = _without_virtual_host(field)
    if found := _PEER_AND_FORWARDED.fullmatch(text):
        return read_client(found["peer"], found["round"] or found["square"] or "")
    # Of two words that are not addresses, only a port shows that the first is a virtual host.
    is_certain = is_certain and (text == field or ":" in field.removesuffix(text))
    return read_client(text.strip('"'), is_certain=is_certain)


def _without_virtual_host(text: str) -> str:
    found = _VIRTUAL_HOST.match(text)
    if found is None:
        return text
    if parse_address(found["host"]) and not found["port"]:
        raise Unreadable("it starts with two addresses, and does not show which is the peer")
    return text[found.end() :]


def _user(words: list[str]) -> str | None:
    user = " ".join(words)
    if user in ("-", '""', '"-"'):
        return None
    # A dash or an address among the words is a further field of some other format.
    if any(word == "-" or parse_address(word) for word in re.split("[ ,()]", user)):
        raise Unreadable(_UNCLEAR)
    return user
