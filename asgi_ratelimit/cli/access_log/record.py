"""A logged request, and reading the fields that every format has: its client, time and status."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

from ...core.address import parse_address
from ...core.units import SECOND
from ...policy.model import IdentityRules
from ..output import counted

FORWARDED_FOR = b"x-forwarded-for"
_NO_ADDRESS = ("", "-", "unix:")
# What Apache logs in place of the address when HostnameLookups is on.
_HOST_NAME = re.compile(r"localhost|(?:[\w-]++\.)++[a-z]{2,}", re.ASCII | re.IGNORECASE)
_WORD = re.compile(r"\S++")
_UNAUTHORIZED = 401
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# This second is in the year 2286, so a larger Unix time must be in milliseconds or less.
_LATEST_SECOND = 10**10
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: f"{number:02}" for number, name in enumerate(_MONTH_NAMES, start=1)}
_COMMON = re.compile(r"(\d\d?)[/ -]([A-Za-z]{3})[a-z]*[/ -](\d{4})[: ](\d.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d\d?)[/.-](\d\d?)[Tt ]\s*(\d.*)")
_NUMBER = re.compile(r"\d{1,20}(\.\d+)?")
_ZONE_NAME = re.compile(r"\s*(UTC|GMT|z)$")
_ADVICE = "its time is not ISO 8601, a Unix time or like 10/Oct/2025:13:55:36 +0000"


class LoggedClient(NamedTuple):
    # None for a Unix socket.
    peer: str | None
    headers: Sequence[tuple[bytes, bytes]] = ()


def read_client(field: str, forwarded_for: str = "", *, is_certain: bool = False) -> LoggedClient:
    """`field` is one address, or a forwarded list, of which the last is the peer.

    If the format makes it certain that this is the client's field, any one word will do, such as a
    hashed address.
    """
    earlier_hops, _, peer = field.rpartition(",")
    peer = peer.strip()
    headers = forwarded_header(earlier_hops or forwarded_for)
    if peer in _NO_ADDRESS:
        return LoggedClient(None, headers)
    name = _WORD if is_certain else _HOST_NAME
    if parse_address(peer) or (not earlier_hops and name.fullmatch(peer)):
        return LoggedClient(peer, headers)
    raise Unreadable("its client is not an address")


def forwarded_header(hops: str) -> Sequence[tuple[bytes, bytes]]:
    return () if hops in _NO_ADDRESS else ((FORWARDED_FOR, hops.encode("utf-8", "replace")),)


class HiddenClients:
    """Counts the requests from trusted proxies that lack the policy's forwarded header."""

    def __init__(self, rules: IdentityRules) -> None:
        self._rules = rules
        self._count = 0

    def counted_in(self, requests: Iterable["LoggedRequest"]) -> Iterator["LoggedRequest"]:
        rules = self._rules
        trusts_any = bool(rules.trusted_proxies) or rules.trusts_unix
        for request in requests:
            if trusts_any and rules.forwarded_header not in dict(request.headers):
                self._count += self._is_trusted(request.address)
            yield request

    def warnings(self) -> Iterator[str]:
        if self._count:
            yield (
                f"{counted(self._count, 'request')} came from a trusted proxy with no "
                f"{self._rules.forwarded_header.decode()} in the log, so the proxy's address "
                "stood for the client's; log that header, or use the log of the outermost proxy"
            )

    def _is_trusted(self, peer: str | None) -> bool:
        if peer is None:
            return self._rules.trusts_unix
        if parsed := parse_address(peer):
            _, number = parsed
            return self._rules.trusted_proxies.holds(number)
        return False


class Unreadable(ValueError):
    """Why a line is not a request. The reason never quotes the line."""


class LoggedRequest(NamedTuple):
    # Microseconds since 1970.
    time: int
    method: str
    target: str
    # The peer, which may be a proxy. None for a Unix socket.
    address: str | None
    # 0 if the log does not say.
    status: int
    user: str | None = None
    headers: Sequence[tuple[bytes, bytes]] = ()
    api_key: str | None = None
    caller: str | None = None
    plan: str | None = None


def is_method(text: str) -> bool:
    return text.isascii() and text.replace("-", "").isalpha()


def checked_method(text: str) -> str:
    if not is_method(text):
        raise Unreadable("its method is not an HTTP method")
    return text


def split_request_line(text: str) -> tuple[str, str]:
    """The method and the target of `GET /items HTTP/1.1`."""
    method, _, rest = text.strip().partition(" ")
    before_version, _, _ = rest.rpartition(" HTTP/")
    target = (before_version or rest).strip()
    if not target or not is_method(method):
        raise Unreadable("its request is not a method and a path")
    return method, target


def read_status(value: object) -> int:
    """0 if the status is unknown. Such a request was still made, so it is still charged."""
    if type(value) is int:
        return value
    found = re.match(r"\s*([0-9]{3})(?![0-9])", str(value))
    return int(found[1]) if found else 0


def accepted_user(user: str | None, status: int) -> str | None:
    """Servers log the name that a client claims, even when they reject its password."""
    return None if status == _UNAUTHORIZED else user


def read_time(value: object) -> int:
    """Microseconds since 1970."""
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _from_number(value)
    raise Unreadable(_ADVICE)


def spell_time(time: int) -> str:
    return moment_of(time).strftime("%Y-%m-%dT%H:%M:%SZ")


def moment_of(time: int) -> datetime:
    return _EPOCH + time * _MICROSECOND


def _from_number(number: float) -> int:
    for ticks_a_second in (1, 10**3, 10**6, 10**9):
        if 0 <= number < _LATEST_SECOND * ticks_a_second:
            return round(number * (SECOND / ticks_a_second))
    raise Unreadable(_ADVICE)


@lru_cache(maxsize=1024)
def _from_text(text: str) -> int:
    text = text.strip(" []")
    if _NUMBER.fullmatch(text):
        return _from_number(float(text))
    try:
        moment = _parse(text)
        time = ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND
    except (ValueError, KeyError, OverflowError):
        raise Unreadable(_ADVICE) from None
    if not 0 <= time < _LATEST_SECOND * SECOND:
        raise Unreadable("its time is before 1970 or centuries away")
    return time


def _parse(text: str) -> datetime:
    """A date like 01/02/2025 is ambiguous, and a date alone says too little, so both fail."""
    if text[10:11] == "T" and text[4] == "-" and text[-1] not in "zCT":
        return datetime.fromisoformat(text)
    if found := _COMMON.fullmatch(text):
        day, month, year, clock = found.groups()
        month = _MONTHS[month.lower()]
    elif found := _YEAR_FIRST.fullmatch(text):
        year, month, day, clock = found.groups()
    elif text[:3].isalpha():
        return parsedate_to_datetime(text)
    else:
        raise ValueError(text)
    clock = _ZONE_NAME.sub("", clock).replace(" ", "")
    clock = "0" + clock if clock[1:2] == ":" else clock
    return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
