"""API keys, cookies and the query. The first line is the query, and the others are headers."""

import re
from urllib.parse import unquote_to_bytes

from asgi_ratelimit import Caller, Request

from ..calls import Call
from ..inputs import stretched, words
from ..sites import Site

_KEY = b"k3y-acme"

SEEDS = [
    *(b"key=" + _KEY, b"\nx-api-key:" + _KEY, b"\nauthorization:Bearer " + _KEY),
    b'q=007&q2=%ff\ncookie:a="b\\073"; key=' + _KEY,
    b"q=12345678-1234-5678-1234-567812345678\nx-tenant:7.0\norigin:http://a.invalid",
    b"\nx-forwarded-for:192.0.2.1\nx-real-ip:192.0.2.1\nforwarded:for=192.0.2.1",
]
WORDS = words(
    r'x-api-key: authorization: cookie: x-tenant: origin: key= q= & ; , " \ % %00 %0d%0a + urn: '
    r"access-control-request-method: %D9%A3 %C2%B2 %1c",
    *(b"bearer ", b"\n", b"\r", b"\xa0", b"\x85", b"\x1c", _KEY),
)


def _read_everything(request: Request) -> None:
    for view in (request.headers, request.query, request.cookies):
        dict(view)
    assert request.api_key != ""
    assert _KEY.decode() not in repr(request)


_SITE = Site(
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


def check(data: bytes) -> None:
    query, *lines = stretched(data).split(b"\n")
    pairs = (line.partition(b":") for line in lines)
    headers = [(name, value) for name, _, value in pairs if re.fullmatch(rb"[a-z-]+", name)]
    # Repeated lines reach a WSGI app joined, so there the two protocols may differ.
    call = Call(query=query, headers=list(dict(headers).items()))
    caller = _SITE.charged(call)
    if caller is not None and caller.id == "acme":
        is_escaped = b"\\" in data  # cookies have octal escapes
        assert _KEY in unquote_to_bytes(data) or is_escaped, "a customer paid without their key"
    else:
        assert caller == Caller.from_ip(call.peer), f"a header had {caller} pay"
    for response in _SITE.twice(call._replace(headers=headers)):
        assert response.status == 429, "a header lifted the limit"
        assert int(response.headers["retry-after"]) == 60
        assert _KEY not in response.body + repr(response.headers).encode()
