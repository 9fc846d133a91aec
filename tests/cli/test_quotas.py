"""Quotas in the commands that need no store."""

import json
from datetime import UTC, datetime

import pytest

QUOTA = {
    "quota": "1000/month",
    "timezone": "Asia/Tokyo",
    "anchor": "caller.since",
    "alert_at": ["80%", "99.5%"],
}
SPELLED = "1000/month, quota, Asia/Tokyo, from caller.since, alerts at 80% 99.5%"
ACME = {"acme": {"api_keys": ["k"], "attrs": {"since": "2024-01-15", "tier": "gold"}}}


@pytest.mark.parametrize(
    ("plan", "most"),
    [
        (["1000/month"], 1000),
        (["1000/month", {"rate": "10/day", "algorithm": "sliding_window"}], 310),
        (["1000/year", {"rate": "1/day", "algorithm": "sliding_window"}], 366),
        (["1000/minute", "5/month"], 10),
    ],
)
def test_the_most_in_a_quotas_period(cli, write_policy, plan, most):
    answer = cli("check", write_policy(plans={"p": plan}, store="memory://"), "--json").json
    assert answer["plans"][0]["limits"][0]["most_in_one_period"] == most


def test_check_shows_every_key(cli, write_policy):
    path = write_policy(
        plans={"p": [QUOTA, {"quota": "7/week"}]}, customers=ACME, store="memory://"
    )
    lines = [" ".join(line.split()) for line in cli("check", path).out.splitlines()]
    assert any(x.startswith(f"p (default) {SPELLED} ") and "billing month" in x for x in lines)
    assert {"7/week, quota 7 calendar week", "since 1 the plan 'p'", "tier 1 no limit"} < {*lines}
    assert cli("check", path, "--json").json["plans"][0]["limits"][0]["quota"] == {
        "period": "month",
        "timezone": "Asia/Tokyo",
        "anchor": "caller.since",
        "alert_at": [0.8, 0.995],
    }


@pytest.mark.parametrize(
    ("policy", "warning"),
    [
        ({"store": "file:///var/lib/app", "plans": {"p": {"quota": "5/day"}}}, "a reboot empties"),
        ({"customers": {"a": {"attrs": {"since": "15/01/2024"}}}}, "is not a date"),
        ({"limits": {"login": {"quota": "5/day"}}}, "10 tries across a boundary"),
        ({"customers": ACME}, None),
    ],
)
def test_warnings_about_quotas(cli, write_policy, policy, warning):
    path = write_policy(**{"plans": {"p": QUOTA}, "store": "sqlite:///limits.db", **policy})
    warnings = cli("check", path, "--json").json["warnings"]
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_explain_shows_the_callers_own_period(cli, write_policy):
    path = write_policy(plans={"p": QUOTA}, customers=ACME, store="redis://127.0.0.1:1")

    def explained(*arguments):
        answer = cli("explain", path, "GET", "/", *arguments, "--json").json
        ends = datetime.fromisoformat(answer["charges"][0]["period_ends"])
        assert 0 <= (ends - datetime.now(UTC)).days + 1 <= 32
        assert answer["warnings"] == []
        return ends.day, ends.hour, any("no attribute 'since'" in x for x in answer["notes"])

    assert explained("-H", "X-API-Key: k") == (14, 15, False)
    assert explained("--caller", "7", "--attr", "since=2020-05-03") == (2, 15, False)
    assert explained()[1:] == (15, True)
    out = cli("explain", path, "GET", "/", "-H", "X-API-Key: k").out
    assert SPELLED in out
    assert "since=2024-01-15, tier=gold" in out
    assert "77/day" in cli("explain", path, "GET", "/", "--caller=7", "--limit", "p=77/day").out


def test_routes_show_a_quota(cli, write_app):
    app = write_app(f"""
        from fastapi import FastAPI
        from asgi_ratelimit import Limiter, RateLimitMiddleware, limit

        app = FastAPI()
        app.add_middleware(RateLimitMiddleware, limiter=Limiter({{"limits": {{"q": {QUOTA}}}}}))
        app.get("/x")(limit("q")(lambda: None))
    """)
    assert f"q: {SPELLED} (@limit)" in cli("routes", *app).out


def test_simulate_follows_the_logs_dates(cli, write_policy):
    quota = {"quota": "2/month", "anchor": "caller.since", "alert_at": ["50%"]}
    path = write_policy(plans={"p": quota}, customers=ACME)
    days = ["01-10", "01-11", "01-12", "01-16", "01-17", "01-31", "02-01"]
    log = "\n".join(
        json.dumps({"time": f"2024-{day}T12:00:00Z", "ip": "203.0.113.7", "request": "GET /"} | key)
        for day in days
        for key in ({}, {"api_key": "k"})
    )
    answer = cli("simulate", path, "-", "--json", stdin=log.encode()).json
    refused = {each["caller"]: each["refused"] for each in answer["most_refused"]}
    assert refused == {"ip:203.0.113.7": 4, "id:acme": 3}
    assert [(x["share"], x["count"]) for x in answer["alerts"]] == [(0.5, 4)]
    assert answer["warnings"] == []
    assert "Alert at" in cli("simulate", path, "-", stdin=log.encode()).out
