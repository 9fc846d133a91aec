import json
import random

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from asgi_ratelimit import Limiter, RateLimitMiddleware
from asgi_ratelimit.testing import FakeClock
from tests.support.asgi_calls import seen_from

START = 1_772_442_000


def request(second=0, **fields):
    return {"time": START + second, "ip": "192.0.2.1", "method": "GET", "path": "/", **fields}


@pytest.fixture
def simulate(cli, write_policy):
    def run(policy, requests, *options):
        log = "\n".join(map(json.dumps, requests)).encode()
        return cli("simulate", write_policy(**policy), "-", "--json", *options, stdin=log).json

    return run


def test_it_refuses_what_the_middleware_refuses(simulate):
    login = {"rate": "3/minute", "algorithm": "sliding_window", "refund_on": ["2xx"]}
    policy = {
        "plans": {"p": ["20/minute burst 6", {"concurrent": 1}]},
        "limits": {"login": login},
        "routes": [{"match": "/login", "limits": ["login"]}, {"match": "/big", "cost": 4}],
    }
    pick = random.Random(1).choice
    requests = [
        request(
            n // 2,
            ip=pick(["192.0.2.1", "192.0.2.2"]),
            path=pick(["/", "/login", "/l%6Fgin?a=1", "/big"]),
            status=pick([200, 401]),
        )
        for n in range(120)
    ]

    async def app(scope, receive, send):
        await Response(status_code=int(dict(scope["headers"])[b"status"]))(scope, receive, send)

    clock, refused = FakeClock(), {"ip:192.0.2.1": 0, "ip:192.0.2.2": 0}
    limited = RateLimitMiddleware(app, Limiter(policy, store="memory://", clock=clock))
    for n, each in enumerate(requests):
        client = TestClient(seen_from(each["ip"], limited))
        response = client.get(each["path"], headers={"status": str(each["status"])})
        refused[f"ip:{each['ip']}"] += response.status_code == 429
        clock.advance(n % 2)

    answer = simulate(policy, requests)
    assert {each["caller"]: each["refused"] for each in answer["most_refused"]} == refused
    assert answer["refused"] == sum(step["refused"] for step in answer["timeline"]) > 0


def test_the_logged_status_decides_refunds(simulate):
    policy = {"plans": {"p": {"rate": "2/hour", "refund_on": ["2xx"]}}}
    assert simulate(policy, [request(status=200)] * 5)["refused"] == 0
    answer = simulate(policy, [request(status=401)] * 5)
    assert (answer["refused"], answer["most_refused"][0]["by"]) == (3, {"p": 3})


def test_held_requests_take_no_real_time(simulate):
    policy = {"plans": {"p": {"rate": "1/hour", "max_wait": "2 hours"}}, "max_waiters": 0}
    answer = simulate(policy, [request()] * 4)
    assert (answer["held"], answer["longest_hold"], answer["refused"]) == (2, 7200, 1)


def test_shadows_are_counted_apart_and_the_off_switch_is_ignored(simulate):
    policy = {"plans": {"p": {"rate": "1/hour", "shadow": True}}, "enabled": False}
    answer = simulate(policy | {"store": "${NOT_SET_HERE}"}, [request()] * 3)
    assert (answer["refused"], answer["would_refuse"], answer["warnings"]) == (0, 2, [])


@pytest.mark.parametrize("source", ["header:X-Key", "bearer", "query:k", "cookie:k"])
def test_logged_keys_find_their_customers_and_are_never_printed(simulate, source):
    policy = {
        "plans": {"free": "1/hour", "pro": "2/hour"},
        "default_plan": "free",
        "customers": {"acme": {"plan": "pro", "api_keys": ["acme-secret"]}},
        "identity": {"api_key": source},
    }
    requests = [request(api_key="acme-secret"), request(api_key="other-secret")] * 3
    requests += [request(user="acme-secret")] * 2
    answer = simulate(policy, requests)
    assert [(x["caller"], x["refused"]) for x in answer["most_refused"]] == [
        ("ip:192.0.2.1", 2),
        ("id:acme", 1),
        ("***", 1),
    ]
    assert "give --plan" in answer["notes"][0]
    with_plan = simulate(policy, requests, "--plan", "pro")
    assert with_plan["refused"] == 2
    assert "secret" not in json.dumps([answer, with_plan])


def test_a_line_may_name_its_caller_and_plan(simulate):
    policy = {"plans": {"free": "1/hour", "pro": "2/hour"}, "default_plan": "free"}
    (caller,) = simulate(policy, [request(caller=7, plan="pro")] * 3)["most_refused"]
    assert (caller["caller"], caller["plan"], caller["refused"]) == ("id:7", "pro", 1)


def test_the_worst_caller_is_found_among_more_than_are_remembered(simulate, monkeypatch):
    monkeypatch.setattr("asgi_ratelimit.cli.replay.MOST_CALLERS", 40)
    requests = [request(user=who) for n in range(200) for who in (f"u{n}", f"u{n}", "worst")]
    answer = simulate({"plans": {"p": "1/hour"}}, requests, "--top", 1000)
    assert (answer["refused"], answer["callers_are_exact"]) == (399, False)
    assert len(answer["most_refused"]) <= 40
    worst = answer["most_refused"][0]
    assert (worst["caller"], worst["refused"]) == ("user:worst", 199)


def test_a_full_store_is_reported(simulate):
    answer = simulate({"plans": {"p": "9/hour"}, "max_keys": 3}, [request(user=n) for n in "abcde"])
    assert "max_keys = 3" in answer["warnings"][0]


def test_the_timeline_stays_short_however_long_the_log(simulate):
    answer = simulate({"plans": {"p": "1/s"}}, [request(n**4) for n in range(200)])
    assert len(answer["timeline"]) <= 300
    assert sum(step["admitted"] for step in answer["timeline"]) == 200


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_plot(simulate, tmp_path, name, start):
    assert simulate({"plans": {"p": "1/s"}}, [request()] * 2, "--plot", tmp_path / name)["ok"]
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    "options",
    [("--plot", "a.txt"), ("--plot", "absent/a.png"), ("--field", "ipp=x"), ("--top", -1)],
)
def test_wrong_options_are_usage_errors(cli, write_policy, options):
    assert cli("simulate", write_policy(plans={"p": "1/s"}), "-", *options).code == 2
