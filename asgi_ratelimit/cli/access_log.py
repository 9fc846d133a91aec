"""Reading access logs, plain or compressed, into requests in order of time."""

import gzip
import io
import json
import os
import re
import stat
import sys
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ..core.address import parse_address
from ..core.units import MINUTE, SECOND
from ..policy.routes import WEBSOCKET
from .output import Failure, Misuse, console

Headers = Sequence[tuple[bytes, bytes]]
# The peer, which is None for a Unix socket, and the header that says whom it forwarded for.
_Client = tuple[str | None, Headers]
_LONGEST_LINE = 64 * 1024
_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"BZh": "bzcat",
    b"\xfd7zX": "xzcat",
    b"(\xb5/\xfd": "zstdcat",
    b"PK\3\4": "funzip",
}
_BLOCK = 256 * 1024
# Concatenated files leave byte-order marks, log rotation leaves NULs, and old editors add Ctrl-Z.
_PADDING = " \t\r\n\ufeff\0\x1a\xa0"
_COLOUR = re.compile(r"\x1b\[[0-9;]*+[mK]")
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]++(?:Z|[-+][\d:]++)"
_PREFIXES = re.compile(
    rf"""(?:(?:
        [\w.@-]++\ ++\|                                     # docker compose logs
      | (?:<\d++>)?(?:[A-Z][a-z]{{2}}\ ++\d++\ [\d:]{{8}}|{_TIMESTAMP})
        \ [\w.-]++\ [\w./-]++(?:\[\d++\])?:                 # syslog: time, host and program
      | {_TIMESTAMP}(?:\ std(?:out|err)\ F)?                # --timestamps; Kubernetes' files
    )(?:\s++|$))++""",
    re.VERBOSE,
)
# Docker splits a longer line into records of this many bytes. Only the last ends in a newline.
_DOCKER_RECORD_BYTES = 16 * 1024

# A line that is up to this many lines out of order is sorted into place.
SORTED_LINES = 50_000
# A line that sorting misses is replayed late if it is at most this old. An older one is left out,
# since replaying many of them at one moment would invent a burst.
_TOLERATED_DELAY = MINUTE
_MOST_EXAMPLES = 5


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
    headers: Headers = ()
    api_key: str | None = None
    caller: str | None = None
    plan: str | None = None


def read_lines(name: str, warnings: list[str]) -> Generator[str, None, None]:
    """A line that is too long is cut short, so that none can fill the memory."""
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise Misuse(f"{name}: cannot be read ({error.strerror}); check the path") from None
        try:
            text = _as_text(_with_progress_bar(file, stack), name)
            is_start = True
            while piece := text.readline(_LONGEST_LINE):
                if is_start:
                    yield piece
                is_start = piece[-1] == "\n"
        except (EOFError, zlib.error, gzip.BadGzipFile):
            warnings.append("the gzip data is cut short or damaged; only its start was replayed")
        except OSError as error:
            raise Failure(f"{name}: reading failed ({error.strerror})") from None


def _as_text(file: Any, name: str) -> io.TextIOWrapper:
    stream: Any = io.BufferedReader(file, _BLOCK)
    for magic, program in _OTHER_ARCHIVES.items():
        if stream.peek().startswith(magic):
            raise Misuse(f"{name}: only gzip is read directly; pipe it through {program} to '-'")
    if stream.peek().startswith(_GZIP):
        stream = gzip.GzipFile(fileobj=stream)
    is_wide = stream.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    return io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8", "backslashreplace")


def _with_progress_bar(file: BinaryIO, stack: ExitStack) -> BinaryIO:
    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    progress = Progress(
        "Replaying",
        *columns,
        console=console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    watched = stack.enter_context(progress).wrap_file(file, total=0)
    progress.tasks[0].total = None  # a pipe has no size, and `wrap_file` insists on one
    with suppress(OSError):
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            progress.tasks[0].total = status.st_size
    return watched


class LogReader:
    def __init__(self, own_field_names: Mapping[str, str]) -> None:
        self._json = _JsonReader(own_field_names)
        self._cloudfront_names: list[str] | None = None
        self.lines = self.unreadable = self.too_late = 0
        # Of unreadable lines: the number, the reason and the text.
        self.examples: list[tuple[int, str, str]] = []

    def requests(self, lines: Iterable[str]) -> Iterator[LoggedRequest]:
        """The requests in the lines, in order of time."""
        latest = 0
        for request in _nearly_sorted(self._parsed(lines)):
            if request.time >= latest:
                latest = request.time
                yield request
            elif latest - request.time <= _TOLERATED_DELAY:
                yield request._replace(time=latest)
            else:
                self.too_late += 1

    def _parsed(self, lines: Iterable[str]) -> Iterator[LoggedRequest]:
        for number, whole_line in _out_of_docker_records(lines):
            line = whole_line
            if "\x1b" in line:
                line = _COLOUR.sub("", line).strip(_PADDING)
            if prefixes := _PREFIXES.match(line):
                line = line[prefixes.end() :]
            if not line or line[0] == "#":
                if line.startswith("#Fields:"):
                    self._cloudfront_names = line.removeprefix("#Fields:").lower().split()
                continue
            self.lines += 1
            try:
                yield self._read(line)
            except Unreadable as error:
                self.unreadable += 1
                # The first few are kept, and after those the first one for each reason.
                is_new = all(str(error) != reason for _, reason, _ in self.examples)
                if is_new or len(self.examples) < _MOST_EXAMPLES:
                    self.examples.append((number, str(error), whole_line))

    def _read(self, line: str) -> LoggedRequest:
        """Each line shows its own format, so logs of several kinds can be joined."""
        if line[0] == "{":
            return self._json.read(line)
        if _ENVOY_START.match(line):
            return _read_envoy(line)
        if _ALB_START.match(line):
            return _read_alb(line)
        if self._cloudfront_names is not None and '"' not in line:  # CloudFront encodes every quote
            return _read_cloudfront(line, self._cloudfront_names)
        return _read_common(line)


def _out_of_docker_records(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number. A record of Docker's json-file driver gives the line inside it."""
    unfinished: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(lines, start=1):
        line = line.strip(_PADDING)
        record = None
        if line.startswith("{") and '"log"' in line:
            with suppress(ValueError, RecursionError):
                record = json.loads(line)
        match record:
            case {"log": str(part), "stream": "stdout" | "stderr" as stream}:
                first_number, start = unfinished.pop(stream, (number, ""))
                text = (start + part)[:_LONGEST_LINE]
                is_full = len(part.encode("utf-8", "replace")) >= _DOCKER_RECORD_BYTES
                if is_full and not part.endswith("\n"):
                    unfinished[stream] = first_number, text
                else:
                    yield first_number, text.strip(_PADDING)
            case _:
                yield number, line
    yield from unfinished.values()


def _nearly_sorted(requests: Iterable[LoggedRequest]) -> Iterator[LoggedRequest]:
    """Sorting in overlapping batches is far quicker than a heap on lines that are mostly sorted."""
    by_time = attrgetter("time")
    held: list[LoggedRequest] = []
    for request in requests:
        held.append(request)
        if len(held) == 2 * SORTED_LINES:
            held.sort(key=by_time)
            yield from held[:SORTED_LINES]
            del held[:SORTED_LINES]
    yield from sorted(held, key=by_time)


# The fields that every format has

_FORWARDED_FOR = b"x-forwarded-for"
_NO_ADDRESS = ("", "-", "unix:")
# What Apache logs in place of the address when HostnameLookups is on.
_HOST_NAME = re.compile(r"localhost|(?:[\w-]++\.)++[a-z]{2,}", re.ASCII | re.IGNORECASE)
_WORD = re.compile(r"\S++")
# Servers log the name that a client claims, even when they reject its password with this status.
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
_NO_TIME = "its time is not ISO 8601, a Unix time or like 10/Oct/2025:13:55:36 +0000"


def _read_client(field: str, forwarded_for: str = "", *, is_certain: bool = False) -> _Client:
    """`field` is one address, or a forwarded list, of which the last is the peer.

    If the format makes it certain that this is the client's field, any one word will do, such as a
    hashed address.
    """
    earlier_hops, _, peer = field.rpartition(",")
    peer, headers = peer.strip(), _forwarded_header(earlier_hops or forwarded_for)
    if peer in _NO_ADDRESS:
        return None, headers
    name = _WORD if is_certain else _HOST_NAME
    if parse_address(peer) or (not earlier_hops and name.fullmatch(peer)):
        return peer, headers
    raise Unreadable("its client is not an address")


def _forwarded_header(hops: str) -> Headers:
    return () if hops in _NO_ADDRESS else ((_FORWARDED_FOR, _encoded(hops)),)


def is_method(text: str) -> bool:
    return text.isascii() and text.replace("-", "").isalpha()


def _checked_method(text: str) -> str:
    if not is_method(text):
        raise Unreadable("its method is not an HTTP method")
    return text


def _split_request_line(text: str) -> tuple[str, str]:
    """The method and the target of `GET /items HTTP/1.1`."""
    method, _, rest = text.strip().partition(" ")
    before_version, _, _ = rest.rpartition(" HTTP/")
    target = (before_version or rest).strip()
    if not target or not is_method(method):
        raise Unreadable("its request is not a method and a path")
    return method, target


def _read_status(value: object) -> int:
    """0 if the status is unknown. Such a request was still made, so it is still charged."""
    if type(value) is int:
        return value
    found = re.match(r"\s*([0-9]{3})(?![0-9])", str(value))
    return int(found[1]) if found else 0


def read_time(value: object) -> int:
    """Microseconds since 1970."""
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        for ticks_a_second in (1, 10**3, 10**6, 10**9):
            if 0 <= value < _LATEST_SECOND * ticks_a_second:
                return round(value * (SECOND / ticks_a_second))
    raise Unreadable(_NO_TIME)


@lru_cache(maxsize=1024)
def _from_text(text: str) -> int:
    text = text.strip(" []")
    if _NUMBER.fullmatch(text):
        return read_time(float(text))
    try:
        moment = _parse_time(text)
        time = ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND
    except (ValueError, KeyError, OverflowError):
        raise Unreadable(_NO_TIME) from None
    if not 0 <= time < _LATEST_SECOND * SECOND:
        raise Unreadable("its time is before 1970 or centuries away")
    return time


def _parse_time(text: str) -> datetime:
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


# The common and combined formats

_COMMON_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_LINE = re.compile(
    # The start runs up to the first brackets that a quote follows, which hold the time.
    r'(?P<start>(?:[^\[]++|\[(?![^\[\]]++\]\s++"))*+)\[(?P<time>[^\]]++)\]'
    rf'\s++"(?P<request>{_COMMON_QUOTED})"\s++(?P<status>\d{{3}}|-)(?!\S)'
    # The size, the referrer and the agent, then the X-Forwarded-For that nginx's default adds.
    rf'(?:\s++\S++\s++"{_COMMON_QUOTED}"\s++"{_COMMON_QUOTED}"\s++"(?P<forwarded>{_COMMON_QUOTED})")?'
)
# `PEER (FORWARDED)` is a usual Apache format, and `PEER - [FORWARDED]` one of ingress-nginx's.
_PEER_AND_FORWARDED = re.compile(r"(?P<peer>[^ ,]++) (?:\((?P<round>.*)\)|- \[(?P<square>.*)\])")
_VIRTUAL_HOST = re.compile(r"(?P<host>[\w.*-]++|\[[\w:.]++\])(?P<port>:\d++)? (?![(,]|- )")
_IDENT = re.compile(r"[\w.@-]++")
_UNCLEAR = "the fields before its time are not a client, an ident and a user"


def _read_common(line: str) -> LoggedRequest:
    found = _LINE.match(line)
    if found is None:
        raise Unreadable(_why_not(line))
    start, time, request, status_text, forwarded = found.groups()
    (peer, headers), user = _client_and_user(start)
    method, target = _split_request_line(request)
    # Other formats put something else after the agent, such as a duration.
    if forwarded and not headers and parse_address(forwarded.rpartition(",")[-1]):
        headers = _forwarded_header(forwarded)
    status = 0 if status_text == "-" else int(status_text)
    user = None if status == _UNAUTHORIZED else user
    return LoggedRequest(read_time(time), method, target, peer, status, user, headers)


def _why_not(line: str) -> str:
    if line == "[" or line.startswith("[{"):
        return "it starts a JSON array; give one object a line, as jq -c '.[]' does"
    if re.match(r"[\d-]{10}\t", line):
        return "it looks like CloudFront's, but no #Fields line comes before it"
    return "it is not in the common, combined, JSON Lines, ALB, CloudFront or Envoy format"


@lru_cache(maxsize=1024)
def _client_and_user(start: str) -> tuple[_Client, str | None]:
    """From `CLIENT IDENT USER`. The client and the user may each be several words."""
    words = start.split()
    match words:
        case [client, "-", "-"]:
            return _read_client(client.strip('"'), is_certain=True), None
        case ["-", user]:  # gunicorn on a Unix socket logs an empty client
            return (None, ()), _user([user])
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


def _client(field: str, *, is_certain: bool) -> _Client:
    text = field
    if host := _VIRTUAL_HOST.match(field):
        if parse_address(host["host"]) and not host["port"]:
            raise Unreadable("it starts with two addresses, and does not show which is the peer")
        # Of two words that are not addresses, only a port shows that the first is a virtual host.
        text, is_certain = field[host.end() :], is_certain and ":" in host[0]
    if found := _PEER_AND_FORWARDED.fullmatch(text):
        return _read_client(found["peer"], found["round"] or found["square"] or "")
    return _read_client(text.strip('"'), is_certain=is_certain)


def _user(words: list[str]) -> str | None:
    user = " ".join(words)
    if user in ("-", '""', '"-"'):
        return None
    # A dash or an address among the words is a further field of some other format.
    if any(word == "-" or parse_address(word) for word in re.split("[ ,()]", user)):
        raise Unreadable(_UNCLEAR)
    return user


# JSON Lines

# The names that each field may have, likeliest first. `a.b` is the key `b` in the object `a`, or
# a key with a dot in it.
FIELDS = {
    "time": "StartUTC time timestamp ts time_iso8601 time_local msec start_time "
    "EdgeStartTimestamp datetime date",
    "ip": "ip client_ip remote_addr remote_ip remote_address client_addr ClientHost "
    "request.client_ip request.remote_ip httpRequest.remoteIp client.ip source.ip "
    "downstream_remote_address ip_address client",
    "method": "method request_method http_method ClientRequestMethod request.method "
    "httpRequest.requestMethod http.request.method",
    "path": "request_uri path uri url request_path ClientRequestURI request.uri request.path "
    "request.url httpRequest.requestUrl url.original url.path x-envoy-origin-path",
    "request": "request request_line",
    "status": "status status_code response_code DownstreamStatus EdgeResponseStatus "
    "httpRequest.status response.status http.response.status_code",
    "user": "user user_id remote_user username ClientUsername user.id user.name",
    "api_key": "api_key",
    "caller": "caller caller_id",
    "plan": "plan",
    "headers": "headers request_headers request.headers",
}
_ABSENT = (None, "", "-")
# Traefik and Caddy log REDACTED in place of a secret.
_ABSENT_HEADER = (*_ABSENT, "REDACTED")
# nginx names a header `http_x_real_ip`, Traefik `request_X-Real-Ip`, and others `x_real_ip`.
_HEADER_PREFIX = re.compile(r"request_(?=[A-Z]|x[-_])|(?i:http_|(?=x[-_]))")
_TRAEFIKS_HEADER = re.compile(r"request_[A-Z]")
_SCALARS = (str, int, float)
_OBJECTS = (dict,)
_Path = tuple[str, ...]


class _Layout(NamedTuple):
    """Where the fields and headers are, worked out once for all lines with the same keys."""

    fields: list[tuple[str, list[_Path]]]
    headers: list[tuple[bytes, str]]
    # True even if the address field is empty, as it is behind a Unix socket.
    has_address: bool
    # False if the only such field is `client`, which may as well hold the name of a program.
    names_address: bool


class _JsonReader:
    def __init__(self, own_names: Mapping[str, str]) -> None:
        self._names = {field: names.split() for field, names in FIELDS.items()}
        self._names |= {field: [name] for field, name in own_names.items()}
        self._own_names = own_names
        self._layout = lru_cache(maxsize=256)(self._find_layout)

    def read(self, line: str) -> LoggedRequest:
        try:
            record = json.loads(line.rstrip(","))
        except (ValueError, RecursionError):
            raise Unreadable("it is not one whole JSON object") from None
        layout = self._layout(tuple(record))
        found: dict[str, Any] = {}
        for field, paths in layout.fields:
            kinds = _OBJECTS if field == "headers" else _SCALARS
            for path in paths:
                value = record
                for key in path:
                    value = value.get(key) if type(value) is dict else None
                if type(value) in kinds and value not in _ABSENT:
                    found[field] = value
                    break
        headers = [
            (name, _encoded(record[key]))
            for name, key in layout.headers
            if record[key] not in _ABSENT_HEADER
        ]
        # Traefik's ClientHost is the peer's address or else, if there is one, the forwarded header.
        host, peer = record.get("ClientHost"), str(record.get("ClientAddr", "")).rpartition(":")[0]
        if host and peer and host != peer.strip("[]") and _FORWARDED_FOR not in dict(headers):
            headers += _forwarded_header(str(host))
        return _request(found, headers, layout)

    def _find_layout(self, keys: tuple[str, ...]) -> _Layout:
        # A client's own header, such as Traefik's `request_Path`, must not pass for a field.
        named = (x for x in keys if not _TRAEFIKS_HEADER.match(x) or x in self._own_names.values())
        spelled = {_simplified(key): key for key in named}
        fields = []
        for field, names in self._names.items():
            paths: list[_Path] = []
            for name in names:
                first, *inner = name.split(".")
                if _simplified(name) in spelled:
                    paths.append((spelled[_simplified(name)],))
                elif inner and _simplified(first) in spelled:
                    paths.append((spelled[_simplified(first)], *inner))
            if paths:
                fields.append((field, paths))
        headers = [
            (_encoded(key[prefix.end() :].lower().replace("_", "-")), key)
            for key in keys
            if (prefix := _HEADER_PREFIX.match(key))
        ]
        direct = {_simplified(key) for key, *inner in dict(fields).get("ip", ()) if not inner}
        names_address = "ip" in self._own_names or direct != {"client"}
        return _Layout(fields, headers, bool(direct), names_address)


def _request(
    found: dict[str, Any], headers: list[tuple[bytes, bytes]], layout: _Layout
) -> LoggedRequest:
    if "time" not in found:
        raise _missing("time")
    if "method" in found and "path" in found:
        method, target = _checked_method(str(found["method"]).strip()), str(found["path"]).strip()
    elif "request" in found:
        method, target = _split_request_line(str(found["request"]))
    else:
        raise _missing("method" if "path" in found else "path")
    for name, value in found.get("headers", {}).items():
        lines = value if isinstance(value, list) else [value]
        headers += [(_encoded(name.lower()), _encoded(x)) for x in lines if x not in _ABSENT_HEADER]
    status = _read_status(found.get("status", 0))
    user = None if status == _UNAUTHORIZED else _text(found.get("user"))
    # With nothing to tell callers apart, they would all be charged to one budget.
    if not layout.has_address and not user and found.keys().isdisjoint(("ip", "api_key", "caller")):
        raise _missing("ip")
    ip = found.get("ip", "")
    try:
        peer, hops = _read_client(str(ip), is_certain=layout.names_address and type(ip) is str)
    except Unreadable:
        raise Unreadable("its ip is not an address; name the field with --field ip=NAME") from None
    if hops:  # the address field was a forwarded list, which stands for the header
        headers = [*hops, *((name, value) for name, value in headers if name != _FORWARDED_FOR)]
    time = read_time(found["time"])
    api_key, caller, plan = (_text(found.get(name)) for name in ("api_key", "caller", "plan"))
    return LoggedRequest(time, method, target, peer, status, user, headers, api_key, caller, plan)


def _missing(field: str) -> Unreadable:
    return Unreadable(f"it has no {field}; name the field with --field {field}=NAME")


def _simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _text(value: Any) -> str | None:
    return None if value is None else str(value).strip()


def _encoded(value: Any) -> bytes:
    return str(value).encode("utf-8", "replace")


# The formats of proxies and clouds

_ALB_START = re.compile(r"(?:https?|h2|grpcs|wss?) \d{4}-")
_ENVOY_START = re.compile(r'\[\d{4}-[^\]]++\] "')
_WEBSOCKET_SCHEMES = ("ws", "wss")
_PROXY_QUOTED = r'(?:[^"\\]++|\\.)*+'
_ALB = re.compile(
    r"(?P<scheme>\S++) (?P<response_time>\S++) \S++ (?P<peer>\S+):\d++ "
    # The target and three durations; after the status, the target's status and two sizes.
    rf'(?:\S++ ){{4}}(?P<status>\d++|-) (?:\S++ ){{3}}"(?P<request>{_PROXY_QUOTED})"'
    # Eight fields, from the agent to the rule's priority. Old logs end before the next one.
    rf'(?:(?: "{_PROXY_QUOTED}"| [^\s"]++){{8}} (?P<request_time>\d{{4}}-\S++))?'
)
_ENVOY = re.compile(
    # After the status: the flags, two sizes and two durations.
    r'\[(?P<time>[^\]]++)\] "(?P<request>\S++ \S++ [^\s"]++)" (?P<status>\d++) '
    r'\S++ (?:[\d-]++ ){4}"(?P<quoted>.*)"'
)


def _read_alb(line: str) -> LoggedRequest:
    if (found := _ALB.match(line)) is None:
        raise Unreadable("it starts like a line of an ALB log, but lacks that format's fields")
    method, target = _split_request_line(found["request"])
    method = WEBSOCKET if found["scheme"] in _WEBSOCKET_SCHEMES else method
    time = read_time(found["request_time"] or found["response_time"])
    peer, _ = _read_client(found["peer"])
    return LoggedRequest(time, method, target, peer, _read_status(found["status"]))


def _read_envoy(line: str) -> LoggedRequest:
    """The default format has no field for the peer, which Envoy appends to X-Forwarded-For."""
    found = _ENVOY.fullmatch(line)
    # Envoy does not escape quotes, so a client's header can add what look like further fields.
    match found["quoted"].split('" "') if found else None:
        case [forwarded_for, _agent, _request_id, _authority, _upstream] if found:
            peer, headers = _read_client(forwarded_for)
        case _:
            raise Unreadable("it starts like a line of Envoy's, but is not in its default format")
    if peer is None:
        raise Unreadable("it has no X-Forwarded-For; set use_remote_address in Envoy")
    method, target = _split_request_line(found["request"])
    time, status = read_time(found["time"]), _read_status(found["status"])
    return LoggedRequest(time, method, target, peer, status, headers=headers)


def _read_cloudfront(line: str, names: list[str]) -> LoggedRequest:
    """CloudFront percent-encodes each value, even one that was percent-encoded already."""
    values = line.split("\t" if "\t" in line else None)
    if len(values) != len(names):
        raise Unreadable("it does not have as many fields as the #Fields line names")
    fields = {name: value for name, value in zip(names, values, strict=True) if value != "-"}
    is_websocket = fields.get("cs-protocol") in _WEBSOCKET_SCHEMES
    try:
        peer, headers = _read_client(fields["c-ip"], unquote(fields.get("x-forwarded-for", "")))
        target, time = fields["cs-uri-stem"], read_time(f"{fields['date']}T{fields['time']}")
        method = WEBSOCKET if is_websocket else _checked_method(fields["cs-method"])
    except KeyError as missing:
        raise Unreadable(f"it has no {missing} field") from None
    if cookie := fields.get("cs(cookie)"):
        headers = [*headers, (b"cookie", unquote_to_bytes(_encoded(cookie)))]
    if query := fields.get("cs-uri-query"):
        target += f"?{query}"
    status = _read_status(fields.get("sc-status"))
    return LoggedRequest(time, method, target.replace("%25", "%"), peer, status, headers=headers)
