"""Whole policy files. The first byte chooses TOML, JSON or YAML."""

import json
import tempfile
from pathlib import Path

import yaml

import asgi_ratelimit.policy.loading  # noqa: F401 - imported late, it would not be instrumented
from asgi_ratelimit import ConfigError, Limiter
from asgi_ratelimit.testing import FakeClock

from ..inputs import STRETCH, stretched, words
from ..policies import POLICY, POLICY_WORDS, check_message, check_works

_SUFFIXES = (".toml", ".json", ".yaml")
_TOML = b"""default_plan = "a"
[plans]
a = "30/minute"
b = ["9/s burst 2", { rate = "5/day", unit = "tokens" }, { concurrent = 0x2 }]
[limits]
c = { rate = "${X:-1/s}", per = "ip", refund_on = [302], plans = { b = "2/s" } }
[customers]
"881" = { plan = "b", api_keys = ["k"] }
[[routes]]
match = "GET /items/{id}"
limits = ["c"]
cost = 2
"""
SEEDS = [
    b"\0" + _TOML,
    b"\0" + _TOML.decode().encode("utf-16"),
    b"\0plans.a = 0x1" + STRETCH,
    b"\1" + json.dumps(POLICY).encode(),
    b'\1{"plans": {"a": "1/s"}}',
    b'\1{"plans": {"\\ud83d\\ude00": "1/s"}, "\\ud83d\\ude00": "\\ud83d\\ude00"}',
    b"\2" + yaml.safe_dump(POLICY).encode(),
    b"\2limits:\n  a: &x {rate: 1/s}\n  b:\n    <<: *x\n    per: ip\n",
]
WORDS = POLICY_WORDS + words(
    r"0x 0b inf nan 1979-05-27 07:32:00 [[ ]] ''' &x *x <<: !!null !!set ~ --- %YAML \U0010ffff",
    *(b"\xef\xbb\xbf", b"\r\n", b"? ", b"- ", b": ", b" = ", b"\xc2\xa0", b"\t", b"//"),
)


def check(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"policy{_SUFFIXES[sum(data[:1]) % len(_SUFFIXES)]}")
        path.write_bytes(stretched(data[1:]))
        try:
            limiter = Limiter.from_file(path, store="memory://", clock=FakeClock())
        except ConfigError as error:
            check_message(error)
        else:
            check_works(limiter)
