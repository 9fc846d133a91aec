"""Targets for what a request says about who sent it."""

import ipaddress
import re
from typing import Any
from urllib.parse import unquote_to_bytes

from asgi_ratelimit import Caller, Request

from .sites import Call, Site
from .target import Target, stretched, words

# `X-Forwarded-For` and `Forwarded`, through both middlewares. The input is the header's text.

_FORWARDED_SEEDS = [
    *(b"192.0.2.1", b"192.0.2.1:80, 10.0.0.2", b"[2001:db8::1]:80", b"::ffff:192.0.2.1"),
    *(b"for=192.0.2.1;proto=https", b'for="[2001:db8::1]:80", For=10.0.0.2', b"for=unknown"),
    b"example.com:8080",
]
_FORWARDED_WORDS = words(
    r'for= by= host= , ; " \" \\ [ ] % : :: 192.0.2.1 10.0.0.2 64:ff9b:: ::ffff: unknown _x', b" "
)

_PROXY, _CLIENT = "10.0.0.1", "203.0.113.9"


def _behind_a_proxy(header: str) -> Site:
    identity: dict[str, Any] = {"trusted_proxies": "10.0.0.0/8", "allow": "192.0.2.1"}
    return Site({"plans": {"p": "1/minute"}, "identity": identity | {"forwarded_header": header}})


_PROXIED_SITES = {name.encode(): _behind_a_proxy(name) for name in ("x-forwarded-for", "forwarded")}


def _charged(name: bytes, peer: str, *lines: bytes) -> Caller | None:
    return _PROXIED_SITES[name].charged(Call(peer=peer, headers=[(name, line) for line in lines]))


def check_forwarded(data: bytes) -> None:
    text = stretched(data)
    client = Caller.from_ip(_CLIENT)
    for name, spelling in ((b"x-forwarded-for", b"%s"), (b"forwarded", b"for=%s")):
        hop, inner = spelling % _CLIENT.encode(), spelling % b"10.0.0.2"
        assert _charged(name, _CLIENT, text) == client, "an untrusted peer chose who pays"
        assert _charged(name, _PROXY, text + b", " + hop) == client, "a prefix chose who pays"
        assert _charged(name, _PROXY, text, hop, inner) == client, "a first line chose who pays"
        if caller := _charged(name, _PROXY, text):
            ipaddress.ip_address(caller.id)
    # A proxy copies the client's Host into its own element, as a quoted string.
    host = b'host="%s"' % data[:1000].replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    for element in (hop + b";" + host, host + b";" + hop):
        assert _charged(b"forwarded", _PROXY, element) == client, "the Host chose who pays"


# API keys, cookies and the query. The first line is the query, and the others are headers.

_KEY = b"k3y-acme"

_HEADER_SEEDS = [
    *(b"key=" + _KEY, b"\nx-api-key:" + _KEY, b"\nauthorization:Bearer " + _KEY),
    b'q=007&q2=%ff\ncookie:a="b\\073"; key=' + _KEY,
    b"q=12345678-1234-5678-1234-567812345678\nx-tenant:7.0\norigin:http://a.invalid",
    b"\nx-forwarded-for:192.0.2.1\nx-real-ip:192.0.2.1\nforwarded:for=192.0.2.1",
]
_HEADER_WORDS = words(
    r'x-api-key: authorization: cookie: x-tenant: origin: key= q= & ; , " \ % %00 %0d%0a + urn: '
    r"access-control-request-method: %D9%A3 %C2%B2 %1c",
    *(b"bearer ", b"\n", b"\r", b"\xa0", b"\x85", b"\x1c", _KEY),
)


def _read_everything(request: Request) -> None:
    for view in (request.headers, request.query, request.cookies):
        dict(view)
    assert request.api_key != ""
    assert _KEY.decode() not in repr(request)


_KEYED_SITE = Site(
    {
        "headers": ["x-ratelimit", "ietf-12"],
        "plans": {"p": "1/minute"},
        "limits": {
            "tenant": {"rate": "5/minute", "per": "header:X-Tenant"},
            "query": {"rate": "5/minute", "per": "query:q"},
            "key": {"rate": "5/minute", "per": "api_key"},
        },
        "customers": {"acme": {"api_keys": [_KEY.decode()]}},
        "identity": {
            "api_key": ["header:X-API-Key", "bearer", "query:key", "cookie:key"],
            "allow": "192.0.2.1",
        },
        "routes": [{"match": "/", "limits": ["tenant", "query", "key"]}],
    },
    identify=_read_everything,
)


def check_headers(data: bytes) -> None:
    query, *lines = stretched(data).split(b"\n")
    pairs = (line.partition(b":") for line in lines)
    headers = [(name, value) for name, _, value in pairs if re.fullmatch(rb"[a-z-]+", name)]
    # Repeated lines reach a WSGI app joined, so there the two protocols may differ.
    call = Call(query=query, headers=list(dict(headers).items()))
    caller = _KEYED_SITE.charged(call)
    if caller is not None and caller.id == "acme":
        is_escaped = b"\\" in data  # cookies have octal escapes
        assert _KEY in unquote_to_bytes(data) or is_escaped, "a customer paid without their key"
    else:
        assert caller == Caller.from_ip(call.peer), f"a header had {caller} pay"
    for response in _KEYED_SITE.twice(call._replace(headers=headers)):
        assert response.status == 429, "a header lifted the limit"
        assert int(response.headers["retry-after"]) == 60
        assert _KEY not in response.body + repr(response.headers).encode()


TARGETS = {
    "forwarded": Target(check_forwarded, _FORWARDED_SEEDS, _FORWARDED_WORDS),
    "headers": Target(check_headers, _HEADER_SEEDS, _HEADER_WORDS),
}
