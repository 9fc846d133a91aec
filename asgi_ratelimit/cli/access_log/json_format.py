"""Lines of JSON, under the field names that common servers and proxies use."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from .client import FORWARDED_FOR, read_client
from .record import (
    LoggedRequest,
    Unreadable,
    accepted_user,
    checked_method,
    read_status,
    split_request_line,
)
from .times import read_time

# The names that each field may have, likeliest first. `a.b` is the key `b` in the object `a`, or
# a key with a dot in it.
FIELDS = {
    "time": "time timestamp ts time_iso8601 time_local msec start_time StartUTC "
    "EdgeStartTimestamp datetime date",
    "ip": "ip client_ip remote_addr remote_ip remote_address ClientHost request.client_ip "
    "request.remote_ip httpRequest.remoteIp client.ip source.ip downstream_remote_address "
    "ip_address client_addr client",
    "method": "method request_method http_method ClientRequestMethod request.method "
    "httpRequest.requestMethod http.request.method",
    "path": "request_uri path uri url request_path ClientRequestURI request.uri request.path "
    "request.url httpRequest.requestUrl url.original url.path",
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


class JsonReader:
    def __init__(self, own_names: Mapping[str, str]) -> None:
        self._names = {field: names.split() for field, names in FIELDS.items()}
        self._names |= {field: [name] for field, name in own_names.items()}
        self._has_own_ip = "ip" in own_names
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
            if record[key] not in _ABSENT
        ]
        return _request(found, headers, layout)

    def _find_layout(self, keys: tuple[str, ...]) -> _Layout:
        spelled = {_simplified(key): key for key in keys}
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
        # nginx names a header `http_x_forwarded_for`; others drop the `http_`.
        headers = [
            (_encoded(key.lower().removeprefix("http_").replace("_", "-")), key)
            for key in keys
            if key.lower().startswith(("http_", "x_", "x-"))
        ]
        direct = {_simplified(key) for key, *inner in dict(fields).get("ip", ()) if not inner}
        return _Layout(fields, headers, bool(direct), self._has_own_ip or direct != {"client"})


def _request(
    found: dict[str, Any], headers: list[tuple[bytes, bytes]], layout: _Layout
) -> LoggedRequest:
    if "time" not in found:
        raise _missing("time")
    if "method" in found and "path" in found:
        method, target = checked_method(str(found["method"]).strip()), str(found["path"]).strip()
    elif "request" in found:
        method, target = split_request_line(str(found["request"]))
    else:
        raise _missing("method" if "path" in found else "path")
    for name, value in found.get("headers", {}).items():
        lines = value if isinstance(value, list) else [value]
        headers += [(_encoded(name.lower()), _encoded(x)) for x in lines if x is not None]
    status = read_status(found.get("status", 0))
    user = accepted_user(_text(found.get("user")), status)
    # With nothing to tell callers apart, they would all be charged to one budget.
    if not layout.has_address and not user and found.keys().isdisjoint(("ip", "api_key", "caller")):
        raise _missing("ip")
    try:
        field = found.get("ip", "")
        client = read_client(str(field), is_certain=layout.names_address and type(field) is str)
    except Unreadable:
        raise Unreadable("its ip is not an address; name the field with --field ip=NAME") from None
    if client.headers:  # the address field was a forwarded list, which stands for the header
        headers = [*client.headers, *((n, value) for n, value in headers if n != FORWARDED_FOR)]
    return LoggedRequest(
        time=read_time(found["time"]),
        method=method,
        target=target,
        address=client.peer,
        status=status,
        user=user,
        headers=headers,
        api_key=_text(found.get("api_key")),
        caller=_text(found.get("caller")),
        plan=_text(found.get("plan")),
    )


def _missing(field: str) -> Unreadable:
    return Unreadable(f"it has no {field}; name the field with --field {field}=NAME")


def _simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _text(value: Any) -> str | None:
    return None if value is None else str(value).strip()


def _encoded(value: Any) -> bytes:
    return str(value).encode("utf-8", "replace")
