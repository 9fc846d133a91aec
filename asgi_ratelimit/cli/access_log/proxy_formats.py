"""The text formats of AWS's application load balancer (ALB), CloudFront and Envoy."""

import re
from urllib.parse import unquote, unquote_to_bytes

from ...policy.paths import WEBSOCKET
from .client import read_client
from .record import LoggedRequest, Unreadable, checked_method, read_status, split_request_line
from .times import read_time

ALB_START = re.compile(r"(?:https?|h2|grpcs|wss?) \d{4}-")
ENVOY_START = re.compile(r'\[\d{4}-[^\]]++\] "')
CLOUDFRONT_HEADER = "#Fields:"

_WEBSOCKET_SCHEMES = ("ws", "wss")
_QUOTED = r'(?:[^"\\]++|\\.)*+'
_ALB = re.compile(
    r"(?P<scheme>\S++) (?P<response_time>\S++) \S++ (?P<peer>\S+):\d++ "
    # The target and three durations; after the status, the target's status and two sizes.
    rf'(?:\S++ ){{4}}(?P<status>\d++|-) (?:\S++ ){{3}}"(?P<request>{_QUOTED})"'
    # Eight fields, from the agent to the rule's priority. Old logs end before the next one.
    rf'(?:(?: "{_QUOTED}"| [^\s"]++){{8}} (?P<request_time>\d{{4}}-\S++))?'
)
_ENVOY = re.compile(
    # After the status: the flags, two sizes and two durations.
    r'\[(?P<time>[^\]]++)\] "(?P<request>\S++ \S++ [^\s"]++)" (?P<status>\d++) '
    r'\S++ (?:[\d-]++ ){4}"(?P<quoted>.*)"'
)


def read_alb(line: str) -> LoggedRequest:
    found = _ALB.match(line)
    if found is None:
        raise Unreadable("it starts like a line of an ALB log, but lacks that format's fields")
    method, target = split_request_line(found["request"])
    return LoggedRequest(
        time=read_time(found["request_time"] or found["response_time"]),
        method=WEBSOCKET if found["scheme"] in _WEBSOCKET_SCHEMES else method,
        target=target,
        address=read_client(found["peer"]).peer,
        status=read_status(found["status"]),
    )


def read_envoy(line: str) -> LoggedRequest:
    """The default format has no field for the peer, which Envoy appends to X-Forwarded-For."""
    found = _ENVOY.fullmatch(line)
    # Envoy does not escape quotes, so a client's header can add what look like further fields.
    match found["quoted"].split('" "') if found else None:
        case [forwarded_for, _agent, _request_id, _authority, _upstream] if found:
            client = read_client(forwarded_for)
        case _:
            raise Unreadable("it starts like a line of Envoy's, but is not in its default format")
    if client.peer is None:
        raise Unreadable("it has no X-Forwarded-For; set use_remote_address in Envoy")
    method, target = split_request_line(found["request"])
    time, status = read_time(found["time"]), read_status(found["status"])
    return LoggedRequest(time, method, target, client.peer, status, headers=client.headers)


class CloudFrontReader:
    """Reads the lines below one `#Fields:` header of a standard log."""

    def __init__(self, header: str) -> None:
        self._names = header.removeprefix(CLOUDFRONT_HEADER).lower().split()

    def read(self, line: str) -> LoggedRequest:
        values = line.split("\t" if "\t" in line else None)
        if len(values) != len(self._names):
            raise Unreadable("it does not have as many fields as the #Fields line names")
        pairs = zip(self._names, values, strict=True)
        try:
            return _cloudfront_request({name: value for name, value in pairs if value != "-"})
        except KeyError as missing:
            raise Unreadable(f"it has no {missing} field") from None


def _cloudfront_request(fields: dict[str, str]) -> LoggedRequest:
    """CloudFront percent-encodes each value, even one that was percent-encoded already."""
    client = read_client(fields["c-ip"], unquote(fields.get("x-forwarded-for", "")))
    headers = list(client.headers)
    if cookie := fields.get("cs(cookie)"):
        headers.append((b"cookie", unquote_to_bytes(cookie.encode("utf-8", "replace"))))
    target = fields["cs-uri-stem"]
    if query := fields.get("cs-uri-query"):
        target += f"?{query}"
    is_websocket = fields.get("cs-protocol") in _WEBSOCKET_SCHEMES
    return LoggedRequest(
        time=read_time(f"{fields['date']}T{fields['time']}"),
        method=WEBSOCKET if is_websocket else checked_method(fields["cs-method"]),
        target=target.replace("%25", "%"),
        address=client.peer,
        status=read_status(fields.get("sc-status")),
        headers=headers,
    )
