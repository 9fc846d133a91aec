"""The target for access-log lines, in every format, and their replay."""

import json

from asgi_ratelimit.cli.access_log import LoggedRequest, LogReader, is_method, read_time
from asgi_ratelimit.cli.output import spell_time
from asgi_ratelimit.cli.replay import Replay
from asgi_ratelimit.cli.simulate import findings
from asgi_ratelimit.core.units import SECOND

from .policies import COMPILED_POLICY
from .target import Target, stretched, words

_SOUND = '203.0.113.7 - - [02/Mar/2026:10:00:00 +0100] "POST /login HTTP/1.1" 200 5'

_LOG_SEEDS = [
    _SOUND.encode() + b' "-" "an \\"agent\\"" "198.51.100.1, 192.0.2.1"',
    b'site:443 [2001:db8::1] - bob [2026-03-02T09:00:00Z] "GET http://a/b?c HTTP/2.0" - -',
    b'192.0.2.1, 10.0.0.1 - - [Mon, 02 Mar 2026 09:00:00 GMT] "GET /" 401 0',
    b'{"time":"2026/3/2 9:00:00 UTC","ip":"::1","method":"GET","path":"/","status":200}',
    b'{"ts":1772442000.25,"request":{"client_ip":"::1","method":"GET","uri":"/",'
    b'"headers":{"X-Api-Key":["k"]}},"status":"200 OK","user":7,"plan":"p"}',
    b'{"msec":"1772442000250","request":"GET / HTTP/1.1","caller":"c","http_x_real_ip":"::1"}',
    b'\x1b[36mweb-1  | \x1b[0m2026-03-02T09:00:00Z 10.0.0.9 (::1) - - [1772442000] "GET /" 200 5',
    json.dumps({"log": _SOUND + "\n", "stream": "stdout"}).encode(),
    b'h2 2026-03-02T09:00:01Z app/a/1 192.0.2.1:2817 - 0 0 -1 200 - 1 2 "GET http://a:80/ HTTP/2" '
    b'"curl" - - - "-" "-" "-" 0 2026-03-02T09:00:00Z',
    b'[2026-03-02T09:00:00.310Z] "GET / HTTP/2" 0 DC 1 0 2 - "::1,192.0.2.1" "a" "b" "c" "d"',
    b"#Fields: date time c-ip cs-method cs-uri-stem cs(Cookie) x-forwarded-for\n"
    b"2026-03-02\t09:00:00\t::1\tGET\t/%2520\tk=%20\t192.0.2.1",
]
_LOG_WORDS = words(
    r'"time": "ip": "user": "status": "headers": "api_key": "x_a": null true NaN Infinity 1e999 '
    r'-1 [] {} \ud800 \u0000 \n \" [ ] " - unix: +2359 -0000 9999 1970 2286 .999999 Z T UTC '
    "\u0663 \xb2 \ufeff",
    b"\n",
)


def check_access_logs(data: bytes) -> None:
    text = stretched(data).decode("utf-8", "backslashreplace")
    lines = text.split("\n")
    reader = LogReader({})
    requests = list(reader.requests(lines))
    assert reader.lines == len(requests) + reader.unreadable + reader.too_late, "a line vanished"
    assert requests == sorted(requests, key=lambda request: request.time)
    for request in requests:
        assert is_method(request.method)
        assert read_time(spell_time(request.time)) == request.time // SECOND * SECOND
    if requests:
        _check_replay(reader, requests)
    (sound,) = LogReader({}).requests([_SOUND])
    assert sound in LogReader({}).requests([*lines, _SOUND]), "one line spoiled the next"
    agent = json.dumps(text)  # escaped as servers do it
    (with_agent,) = LogReader({}).requests([f'{_SOUND} "-" {agent}'])
    assert with_agent == sound, "the user agent changed the request"


def _check_replay(reader: LogReader, requests: list[LoggedRequest]) -> None:
    """Whatever the reader lets through, `simulate` must be able to charge and report."""
    replay = Replay(COMPILED_POLICY, None)
    replay.run(requests)
    assert replay.requests == len(requests)
    json.dumps(findings(replay, reader, 10), allow_nan=False)


TARGETS = {
    "access_logs": Target(check_access_logs, _LOG_SEEDS, _LOG_WORDS),
}
