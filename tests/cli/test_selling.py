"""`history`, `adjust`, credit in `grant` and `usage`, `--app`, and `reset --all`."""

import csv
import io
import json
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from asgi_ratelimit import Caller, Limiter
from asgi_ratelimit.testing import FakeClock

POLICY = {
    "store_timeout": "10s",
    "default_plan": "free",
    "plans": {
        "free": "10/year",
        "metered": {"quota": "100/year", "overage": "unlimited", "alert_at": ["50%"]},
        "=2+3": {"quota": "100/year", "unit": "tokens"},
    },
    "customers": {"acme": {"plan": "metered", "api_keys": ["acme-one", "acme-two"]}},
    "limits": {"keyed": {"quota": "7/year", "per": "api_key"}, "logins": "3/day"},
}
APP = """
    from datetime import UTC, datetime
    from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware
    from asgi_ratelimit.testing import FakeClock

    ANN = Caller("881", "metered", limits={{"metered": {{"quota": "20/year"}}}})

    async def account(id):
        print("asked")
        return {{"ann@example.com": ANN}}.get(id) if id != "broken" else 1 / 0

    clock = FakeClock(datetime(2025, 3, 1, tzinfo=UTC))
    limiter = Limiter.from_file(
        {path!r}, account=account, lookup={{"ann-key": ANN}}.get, clock=clock,
        on_threshold=lambda caller, usage, share: print("alert for", caller.id),
    )
    app = RateLimitMiddleware(lambda scope, receive, send: None, limiter=limiter)
"""


@pytest.fixture
def policy(write_policy, tmp_path):
    return write_policy(**POLICY, store=f"sqlite:///{tmp_path}/limits.db")


@pytest.fixture
def limiter(policy):
    with closing(Limiter.from_file(policy)) as limiter:
        limiter.check("logins", "somebody")
        yield limiter


@pytest.fixture
def app(write_app, policy, limiter):
    name, *folder = write_app(APP.format(path=str(policy)))
    return "--app", name.replace(":app", ":limiter"), *folder


def module_of(app):
    return sys.modules[app[1].partition(":")[0]]


def figures(result, *names):
    return tuple(result.json["limits"][0][name] for name in names)


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("expires", "credit"),
    [("never", [5, 5]), ("500 days", [5, 0]), ("2026-06-01T00:00+02:00", [5, 0]), ("2h", [0, 0])],
)
def test_a_grant_lasts_as_long_as_it_says(cli, app, expires, credit):
    result = cli("grant", *app, "metered", "ann@example.com", 5, "--expires", expires, "--json")
    assert (result.json["granted"], result.json["warnings"]) == ({"cost": 5}, [])
    for left in credit:
        module_of(app).clock.advance(timedelta(days=400))
        assert figures(cli("usage", *app, "ann@example.com", "--json"), "credit") == (left,)


def test_adjust_says_what_it_changed(cli, policy, limiter):
    def adjust(*words):
        return cli("adjust", policy, "metered", "acme", *words, "--json").json

    assert adjust("+130", "--id=a")["adjusted"] == {"cost": 130}
    again = adjust("130", "--id=a")
    assert (again["adjusted"], "counts only once" in again["notes"][0]) == ({}, True)
    assert "by -10" in cli("adjust", policy, "metered", "acme", "-10").out
    assert (limiter.usage("acme")[0].used, limiter.usage("acme")[0].overage) == (120, 20)
    assert "only 120 of 100/year was used" in adjust("-1,000")["warnings"][0]


def test_usage_shows_what_is_reserved_credit_and_overage(cli, policy, limiter):
    limiter.check("metered", "acme", 103)
    limiter.grant("metered", "acme", 20)
    with limiter.hold("metered", "acme", 6):
        result, table = cli("usage", policy, "acme", "--json"), cli("usage", policy, "acme").out
    assert figures(result, "reserved", "credit", "overage") == (6, 20, 3)
    assert "Reserved Credit Overage" in lines(table)[2] and "% 6 20 3 in" in lines(table)[3]


def test_usage_and_history_have_each_of_a_customers_keys(cli, policy, limiter):
    for key, amount in (("acme-one", 1), ("acme-two", 2)):
        limiter.check("keyed", key, amount)
    result = cli("usage", policy, "acme", "--json")
    used = {x["api_key"]: x["used"] for x in result.json["limits"] if x["name"] == "keyed"}
    assert (sorted(used.values()), "acme-one" in result.text) == ([1, 2], False)
    assert sorted(day.included for day in limiter.history("acme")) == [1, 2]
    assert "each API key: keyed" in cli("usage", policy, "7").out


def test_history_has_a_bar_for_each_day(cli, app):
    for amount in (40, 10, -20):
        cli("adjust", *app, "metered", "ann@example.com", amount)
        module_of(app).clock.advance(timedelta(days=1) * (amount > 0))
    assert lines(cli("history", *app, "ann@example.com").out) == [
        "History of id:881",
        "",
        "Day Name Included Granted Overage",
        "2025-03-01 metered 20 0 20 ####################",
        "2025-03-02 metered 0 0 10 #####",
        "2025-03-03 metered 0 0 -20 ---------- open",
    ]
    days = cli("history", *app, "ann@example.com", "--since=2025-03-02", "--json").json["days"]
    assert [(x["start"], x["overage"], x["closed"]) for x in days] == [
        ("2025-03-02T00:00:00+00:00", 10, True),
        ("2025-03-03T00:00:00+00:00", -20, False),
    ]


@pytest.mark.parametrize("id", ["007", "1e5", "=1+1", 'a;=1+1,"@b', "zoë"])
def test_the_csv_has_no_cell_that_a_spreadsheet_would_work_out(cli, policy, limiter, id):
    clock = FakeClock(datetime.now(UTC) - timedelta(days=2))
    with closing(Limiter.from_file(policy, clock=clock)) as earlier:
        earlier.check("=2+3", Caller(id), tokens=4)
    text = cli("history", policy, id, "--csv").out
    [row] = csv.DictReader(io.StringIO(text))
    assert row["caller"].replace("'", "") == f"id:{id}"
    assert (row["name"], row["included"], row["closed"]) == ("'=2+3", "4", "true")
    assert row["id"] == limiter.history(id)[0].id and row["id"].startswith("day_")
    assert not [x for x in text.replace(";", ",").split(",") if x.lstrip('" ')[:1] in ("=", "@")]


def test_an_empty_csv_has_its_warning_apart(cli, policy, limiter):
    result = cli("history", policy, "a-mistaken-key", "--csv")
    assert (len(result.out.splitlines()), "no quota has been used" in result.err) == (1, True)
    assert "a-mistaken-key" not in result.text


def test_the_apps_hooks_name_the_caller(cli, app, policy):
    result = cli("adjust", *app, "metered", "ann@example.com", 15, "--json")
    assert (figures(result, "used", "limit"), "alert for 881" in result.err) == ((15, 20), True)
    by_key = cli("usage", *app, "--api-key", "--json", stdin=b"ann-key")
    whole_app = ("--app", app[1].replace(":limiter", ":app"), *app[2:])
    for result in (by_key, cli("usage", policy, *whole_app, "ann@example.com", "--json")):
        assert (result.json["caller"], figures(result, "used")) == ("id:881", (15,))
    assert figures(cli("peek", *app, "metered", "ann@example.com", "--json"), "remaining") == (5,)
    assert cli("invalidate", *app, "ann@example.com", "--json").json["caller"] == "id:881"
    assert cli("ban", *app, "ann@example.com", "--json").json["warnings"] == []
    assert [each.caller.id for each in module_of(app).limiter.bans()] == ["881"]
    assert cli("unban", *app, "ann@example.com", "--json").json["was_banned"]
    assert cli("reset", *app, "--all", "ann@example.com").code == 0
    assert figures(cli("usage", *app, "ann@example.com", "--json"), "used") == (0,)
    assert cli("usage", *app, "acme", "--json").json["plan"] == "metered"
    assert cli("reset", *app, "logins", "somebody").code == 0


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["grant", "metered", "nobody-at-all", "5"], 2, "knows nobody with that id"),
        (["ban", "nobody-at-all"], 2, "knows nobody with that id"),
        (["usage", "broken"], 1, "account raised ZeroDivisionError"),
        (["usage", "acme", "--prefix=x"], 2, "drop --store and --prefix"),
        (["usage", Path(__file__).parents[2] / "pyproject.toml", "acme"], 2, "leave POLICY out"),
        (["usage", "acme", "--app=json:decoder"], 2, "not a Limiter"),
        (["history", "acme", "--app=json"], 2, "expected MODULE:LIMITER"),
    ],
)
def test_mistakes_with_an_app(cli, app, words, code, said):
    result = cli(words[0], *app, *words[1:])
    assert (result.code, said in result.err, "nobody-at-all" in result.text) == (code, True, False)


@pytest.mark.parametrize(
    ("options", "typed", "code", "used"),
    [([], b"n\n", 1, 9), ([], b"y\n", 0, 0), (["--yes"], b"", 0, 0)],
)
def test_reset_all_asks_at_a_terminal(
    cli, policy, limiter, monkeypatch, options, typed, code, used
):
    monkeypatch.setenv("COLUMNS", "200")
    limiter.grant("metered", "acme", 50, id="paid")
    limiter.check("metered", "acme", 9)
    result = cli(
        "reset", policy, "--all", "acme", "--json", *options, stdin=typed, at_terminal=True
    )
    assert (result.code, result.json["ok"]) == (code, not code)
    assert ("metered 100/year, quota, 50 granted 9 150" in " ".join(lines(result.err))) != bool(
        options
    )
    limiter.grant("metered", "acme", 50, id="paid")
    assert (limiter.usage("acme")[0].used, limiter.usage("acme")[0].credit) == (used, 50)


def replay(cli, path, requests, *options):
    log = "\n".join(
        json.dumps(
            {"time": f"2024-{day}T12:00:00Z", "ip": "203.0.113.7", "request": "GET /"} | more
        )
        for day, more in requests
    )
    return cli("simulate", path, "-", *options, stdin=log.encode())


@pytest.mark.parametrize("unit", ["cost", "tokens"])
def test_simulate_counts_overage(cli, write_policy, unit):
    quota = {"quota": "5/month", "overage": 4, "unit": unit}
    path = write_policy(plans={"p": quota}, routes=[{"match": "/", "cost": {unit: 2}}])
    january = [("01-10", {"status": status}) for status in (200, 200, 200, 500, 200, 200)]
    requests = january + [("02-10", {"status": 200})] * 3
    assert figures(replay(cli, path, requests, "--json"), "refused", "overage") == (1, 4)
    assert "Overage" in replay(cli, path, requests).out


def test_simulate_refuses_a_caller_who_has_no_anchor_for_a_long_period(cli, write_policy):
    acme = {"acme": {"api_keys": ["k"], "attrs": {"since": "2023-11-15"}}}
    path = write_policy(
        plans={"p": {"quota": "1/3 months", "anchor": "caller.since"}}, customers=acme
    )
    requests = [(day, {"api_key": "k"}) for day in ("01-10", "02-14", "02-16")] + [("02-17", {})]
    answer = replay(cli, path, requests, "--json").json
    assert (answer["admitted"], answer["refused"], answer["undecided"]) == (2, 2, 1)
    assert "calendar" not in " ".join(answer["notes"])
    assert "needs each caller's anchor" in " ".join(answer["warnings"])
