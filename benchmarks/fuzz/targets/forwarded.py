"""`X-Forwarded-For` and `Forwarded`, through both middlewares. The input is the header's text."""

import ipaddress
from typing import Any

from asgi_ratelimit import Caller

from ..calls import Call
from ..inputs import stretched, words
from ..sites import Site

SEEDS = [
    *(b"192.0.2.1", b"192.0.2.1:80, 10.0.0.2", b"[2001:db8::1]:80", b"::ffff:192.0.2.1"),
    *(b"for=192.0.2.1;proto=https", b'for="[2001:db8::1]:80", For=10.0.0.2', b"for=unknown"),
    b"example.com:8080",
]
WORDS = words(
    r'for= by= host= , ; " \" \\ [ ] % : :: 192.0.2.1 10.0.0.2 64:ff9b:: ::ffff: unknown _x', b" "
)

_PROXY, _CLIENT = "10.0.0.1", "203.0.113.9"


def _site(header: str) -> Site:
    identity: dict[str, Any] = {"trusted_proxies": "10.0.0.0/8", "allow": "192.0.2.1"}
    return Site({"plans": {"p": "1/minute"}, "identity": identity | {"forwarded_header": header}})


_SITES = {name.encode(): _site(name) for name in ("x-forwarded-for", "forwarded")}


def _charged(name: bytes, peer: str, *lines: bytes) -> Caller | None:
    return _SITES[name].charged(Call(peer=peer, headers=[(name, line) for line in lines]))


def check(data: bytes) -> None:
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
