"""Values as databases, files and the environment give them mean what they plainly say."""

import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from http import HTTPStatus
from ipaddress import ip_address, ip_network
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from asgi_ratelimit import Caller, ConfigError, Limiter
from asgi_ratelimit.testing import FakeClock

BASE = {"plans": {"p": "10/minute"}}


class Plan(Enum):
    PRO = "pro"


@pytest.fixture(params=["policy", "caller"])
def under(request):
    """`under(value)` gives a function that charges a plan with that value: in the policy, or in
    a caller's own limits. The clock stands at midnight, UTC."""

    def build(value):
        clock = FakeClock(datetime(2025, 1, 1, tzinfo=UTC))
        in_policy = request.param == "policy"
        limiter = Limiter({"plans": {"p": value}} if in_policy else BASE, clock=clock)
        caller = Caller("ann", limits=None if in_policy else {"p": value})
        return lambda: limiter.check("p", caller)

    return build


@pytest.mark.parametrize(
    ("value", "rates"),
    [
        ("5000.00/month", ["5000/month"]),
        ("5000.000/month\r\n", ["5000/month"]),
        ("5,000.0000 per month", ["5000/month"]),
        (f"{Decimal('5000.00').normalize()}/month", ["5000/month"]),
        ("5.0/second burst 2.0, 9.0/hour", ["5/second burst 2", "9/hour"]),
        ({"rate": "5/minute\n", "burst": Decimal("2.00")}, ["5/minute burst 2"]),
        ({"rate": "5000/minute", "burst": "1,000\n"}, ["5000/minute burst 1000"]),
        ({"rate": "5/minute", "refund_on": {Decimal("302.0"), HTTPStatus.GONE}}, ["5/minute"]),
        ('["5/second", {"quota": "9/day", "timezone": null}]\n', ["5/second", "9/day"]),
        ('{"rate": "5/second"}', ["5/second"]),
    ],
)
def test_a_limit(under, value, rates):
    assert [each.rate for each in under(value)().limits] == rates


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("5.000/month", "not a plain whole number"),
        ("5000.50/month", "not a plain whole number"),
        ("5000,00/month", "not a plain whole number"),
        (Decimal("5000.00"), "has no period"),
        ({"rate": "5/s", "burst": "1.000"}, "expected a whole number"),
        ({"rate": "5/s", "burst": Decimal("2.5")}, "expected a whole number"),
        ({"rate": "5/s", "burst": Decimal("sNaN")}, "expected a whole number"),
        ({"rate": "5/s", "max_wait": timedelta(seconds=-1)}, "not a length of time"),
        ('{"rate": "5/s", "rate": "9/s"}', "duplicate key"),
        ('{"rate": "5/s"', "is not a rate"),
    ],
)
def test_what_is_not_plain_is_a_mistake(under, value, advice):
    with pytest.raises(ConfigError, match=advice):
        under(value)()


@pytest.mark.parametrize(
    ("zone", "hours"),
    [(ZoneInfo("Asia/Tokyo"), 15), ("Asia/Tokyo\n", 15), (UTC, 24), ("Etc/GMT-2", 22)],
)
def test_a_time_zone(under, zone, hours):
    assert under({"quota": "5/day", "timezone": zone})().reset_after == hours * 3600


@pytest.mark.parametrize(
    ("offset", "hinted"),
    [
        ("GMT+2", ["Etc/GMT-2"]),
        ("gmt + 02:00", ["Etc/GMT-2"]),
        ("UTC-5", ["Etc/GMT+5"]),
        ("+0200", ["Etc/GMT-2"]),
        (timezone(timedelta(hours=2)), ["Etc/GMT-2"]),
        ("GMT+5:30", []),
        ("GMT+2h", []),
    ],
)
def test_the_hint_for_an_offset_is_on_the_same_side_of_greenwich(offset, hinted):
    with pytest.raises(ConfigError) as raised:
        Limiter([{"quota": "5/day", "timezone": offset}])
    assert [x for x in str(raised.value).split("'") if x.startswith("Etc/")] == hinted


def test_a_timedelta(make, site):
    ban = {"after": "1/minute", "duration": [timedelta(hours=2, milliseconds=500)]}
    times = {"store_timeout": timedelta(seconds=1), "identity": {"lookup_ttl": timedelta(0)}}
    app = site(make({"plans": {"p": {"rate": "1/minute", "ban": ban}}, **times}))
    assert [app.get() for _ in range(3)][-1].headers["retry-after-ms"] == "7200500"


@pytest.mark.parametrize(
    "denied",
    [
        ip_address("198.51.100.9"),
        ip_network("198.0.0.0/8"),
        {ip_network("2001:db8::/32"), ip_address("198.51.100.9")},
        "198.51.100.9\n",
        "192.0.2.1\r\n198.51.100.9\r\n",
        '["198.51.100.9"]',
    ],
    ids=repr,
)
def test_addresses(make, site, denied):
    app = site(make(BASE | {"identity": {"deny": denied}}))
    assert [app.get(peer=x).status for x in ("198.51.100.9", "203.0.113.1")] == [403, 200]


def test_proxies_that_can_be_read_only_once_outlast_a_reload(tmp_path, site, tick):
    (path := tmp_path / "policy.toml").write_text('reload = true\nplans.p = "5/minute"')
    app = site(Limiter.from_file(path, trusted_proxies=map(ip_network, ["10.0.0.0/8"])))
    app.get()
    path.write_text('reload = true\nplans.p = "9/minute"')
    tick()
    tick()
    clients = ({"X-Forwarded-For": f"203.0.113.{n}"} for n in (1, 2))
    assert [app.get("/", each, peer="10.0.0.1").remaining for each in clients] == [8, 8]


@pytest.mark.parametrize("cost", [Decimal("4.00"), "4.00", "4\n", {"cost": Decimal(4)}])
def test_a_rules_cost(make, site, cost):
    assert site(make(BASE | {"routes": [{"match": "/", "cost": cost}]})).get().remaining == 6


def test_a_customer_from_a_databases_row(make, site):
    seen, key = [], UUID(int=7)
    attrs = {"credit": Decimal("1.50"), "note": "[1]", "zone": ZoneInfo("Asia/Tokyo")}
    policy = {
        "default_plan": "free\n",
        "plans": {"free": "1/minute", Plan.PRO: {"quota": "9/month", "alert_at": "1%"}},
        "customers": {Decimal("7.0"): {"plan": Plan.PRO, "api_keys": key, "attrs": attrs}},
    }
    limiter = make(policy, on_threshold=lambda caller, *_: seen.append(caller))
    assert site(limiter).get("/", {"X-API-Key": str(key)}).remaining == 8
    assert [(caller.id, caller.attrs) for caller in seen] == [("7", attrs)]


def test_a_variable_may_hold_json_whose_own_text_is_left_alone(make, site, monkeypatch):
    customers = {"ann": {"api_keys": ["${PATH}"], "override": "7/minute"}}
    monkeypatch.setenv("CUSTOMERS", json.dumps(customers))
    app = site(make(BASE | {"customers": "${CUSTOMERS}"}))
    assert app.get("/", {"X-API-Key": "${PATH}"}).remaining == 6


def test_a_variables_last_newline_is_dropped(make, monkeypatch):
    monkeypatch.setenv("APP", "shop\r\n")
    assert make(BASE | {"prefix": "${APP}-limits"}).check("p", "ann")


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (r'{"plans": {"p": "1/s"}, "\ud800": 1}', r"'\ud800'"),
        (r'{"plans": {"p": "1/s\ud800"}}', "plans.p"),
        (r'{"limits": {"a": {"rate": "1/s", "per": "query:\ud800"}}}', "limits.a.per"),
        (r'{"plans": {"p": "1/s"}, "customers": {"a": {"api_keys": "\udc80"}}}', "api_keys"),
    ],
)
def test_half_a_surrogate_pair_is_a_mistake_with_a_place(tmp_path, content, place):
    (path := tmp_path / "policy.json").write_text(content)
    with pytest.raises(ConfigError) as raised:
        Limiter.from_file(path)
    (mistake,) = raised.value.args
    assert f"{place}: is not valid Unicode" in mistake


@pytest.mark.parametrize("line", ["plans.q = {}", "max_keys = {}", "customers.a.override = {}"])
def test_a_number_too_long_to_print_is_a_mistake(tmp_path, line):
    path = tmp_path / "policy.toml"
    path.write_text('plans.p = "1/s"\n' + line.format("0x" + "f" * 5000))
    with pytest.raises(ConfigError, match="far too large"):
        Limiter.from_file(path)
