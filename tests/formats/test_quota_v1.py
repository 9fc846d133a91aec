"""Quotas as the first version to have them stored them, read back through the public API.

The files in quota_v1/ are frozen data. They hold these calls for ACME, at WRITTEN_AT:

    a grant of 200 tokens with the id "invoice-17"; pro 30 and 700 tokens, which alerted at 50%;
    exports 2
"""

import json
from datetime import UTC, datetime
from pathlib import Path

import lmdb
import pytest

from asgi_ratelimit import Caller, Limiter
from asgi_ratelimit.runtime.places import _boot
from asgi_ratelimit.testing import FakeClock
from tests.support.stores import only_on

SAMPLES = Path(__file__).with_name("quota_v1")
WRITTEN_AT = datetime(2025, 1, 30, tzinfo=UTC)
ACME = Caller("acme", "pro", {"since": "2024-03-15"})
HOUR, DAY = 3600, 86400


@pytest.fixture
def clock():
    return FakeClock(WRITTEN_AT)


@only_on(["file", "redis"])
def test_usage_periods_grants_and_alerts_are_kept(store, clock, request, tmp_path):
    sample = json.loads((SAMPLES / f"{store.kind}.json").read_text("utf-8"))
    if store.kind == "file":
        folder = tmp_path / "store" / f"v1-{_boot()}" / "prefix-sample.app"
        folder.mkdir(parents=True)
        with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
            for key, value in sample.items():
                transaction.put(bytes.fromhex(key), bytes.fromhex(value))
    else:
        with request.getfixturevalue("shared_redis").client() as client:
            client.mset({key: bytes.fromhex(value) for key, value in sample.items()})
    shares = []
    limiter = Limiter.from_file(
        SAMPLES / "policy.toml",
        store=store.url,
        clock=clock,
        on_threshold=lambda caller, usage, share: shares.append(share),
    )
    request.addfinalizer(limiter.close)
    clock.advance(DAY)

    limiter.grant("pro", ACME, tokens=200, id="invoice-17")
    without_anchor = Caller("acme", "pro")
    found = [(x.limit, x.used, x.reset_after) for x in limiter.usage(without_anchor)]
    assert found == [(500, 30, DAY), (1200, 700, 43 * DAY - HOUR)]
    weekly = limiter.peek("exports", without_anchor)
    assert (weekly.limit, weekly.remaining, weekly.reset_after) == (5, 3, 3 * DAY)
    assert limiter.peek("free", "acme").remaining == 70
    assert limiter.check("pro", ACME, tokens=260)
    assert shares == [0.8]
