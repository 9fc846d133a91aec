"""Quotas as the first version to have them stored them, read back through the public API.

The files in quota_v1/ are frozen data. They hold these calls for ACME, at WRITTEN_AT:

    a grant of 200 tokens with the id "invoice-17"; pro 30 and 700 tokens, which alerted at 50%;
    exports 2

sql.json is for both SQLite and PostgreSQL. It also has two requests of bob's to the endpoint
`billing.report`, which is marked "3/month".
"""

import json
from datetime import UTC, datetime
from pathlib import Path

import flask
import lmdb
import pytest

from asgi_ratelimit import Caller, Limiter, WSGIRateLimitMiddleware, limit
from asgi_ratelimit.runtime.places import _boot
from asgi_ratelimit.testing import FakeClock
from tests.formats.test_v1 import put_sql_sample
from tests.support.databases import open_database
from tests.support.stores import SQL, only_on

SAMPLES = Path(__file__).with_name("quota_v1")
WRITTEN_AT = datetime(2025, 1, 30, tzinfo=UTC)
ACME = Caller("acme", "pro", {"since": "2024-03-15"})
HOUR, DAY = 3600, 86400


@pytest.fixture
def clock():
    return FakeClock(WRITTEN_AT)


@pytest.fixture
def shares():
    return []


@pytest.fixture
def limiter(store, clock, shares, request, tmp_path):
    """On a store that holds the sample, a day later."""
    name = "sql" if store.kind in SQL else store.kind
    sample = json.loads((SAMPLES / f"{name}.json").read_text("utf-8"))
    if store.kind == "file":
        folder = tmp_path / "store" / f"v1-{_boot()}" / "prefix-sample.app"
        folder.mkdir(parents=True)
        with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
            for key, value in sample.items():
                transaction.put(bytes.fromhex(key), bytes.fromhex(value))
    elif store.kind in SQL:
        put_sql_sample(database := open_database(store.kind, request), sample)
        store.url = database.url
    else:
        with request.getfixturevalue("shared_redis").client() as client:
            client.mset({key: bytes.fromhex(value) for key, value in sample.items()})
    policy = tmp_path / "policy.toml"  # a loaded test machine must not pass for an outage
    policy.write_text('store_timeout = "5s"\n' + (SAMPLES / policy.name).read_text("utf-8"))
    limiter = Limiter.from_file(
        policy,
        store=store.url,
        clock=clock,
        identify=lambda request: Caller("bob"),
        on_threshold=lambda caller, usage, share: shares.append(share),
    )
    request.addfinalizer(limiter.close)
    clock.advance(DAY)
    return limiter


@only_on(["file", *SQL, "redis"])
def test_usage_periods_grants_and_alerts_are_kept(limiter, shares):
    limiter.grant("pro", ACME, tokens=200, id="invoice-17")
    without_anchor = Caller("acme", "pro")
    found = [(x.limit, x.used, x.reset_after) for x in limiter.usage(without_anchor)]
    assert found == [(500, 30, DAY), (1200, 700, 43 * DAY - HOUR)]
    weekly = limiter.peek("exports", without_anchor)
    assert (weekly.limit, weekly.remaining, weekly.reset_after) == (5, 3, 3 * DAY)
    assert limiter.peek("free", "acme").remaining == 70
    assert limiter.check("pro", ACME, tokens=260)
    assert shares == [0.8]


@only_on(["file", *SQL])
def test_totals_go_on_from_where_they_were(limiter):
    assert limiter.check("pro", ACME, tokens=1)
    assert [each.allowed for each in limiter.stats("pro")] == [2, 2]


@only_on(SQL)
def test_a_marks_quota_is_found_under_its_endpoints_name(limiter):
    def report():
        return "ok"

    report.__module__, report.__qualname__ = "billing", "report"
    app = flask.Flask("billing")
    app.get("/report")(limit("3/month")(report))
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter=limiter)
    client = app.test_client()
    assert [client.get("/report", buffered=True).status_code for _ in range(2)] == [200, 429]
