"""The log names each refused caller, at a rate that no traffic can raise."""

import logging
from typing import Annotated

import fastapi
import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, RateLimitMiddleware
from asgi_ratelimit.fastapi import limit_by
from tests.support.quick_site import QuickSite, address

MOST_NAMED = 100
KEY = "sk-live-0123456789abcdef"


@pytest.fixture
def records(caplog):
    """`records(event)` gives the log's records of that kind."""
    caplog.set_level(logging.INFO, "asgi_ratelimit")
    return lambda event="refused": [
        each for each in caplog.records if getattr(each, "ratelimit_event", None) == event
    ]


def names(records):
    return [each.ratelimit_caller for each in records]


def all_text(caplog):
    return "\n".join(f"{each.getMessage()} {vars(each)}" for each in caplog.records)


def test_each_refused_caller_is_named(site, make, logged):
    app = site(make("1/hour"))
    for number in range(5):
        assert app.statuses(3, user=f"auth0|{number}") == [200, 429, 429]
    app.get(user="never refused")
    assert logged("refused") == [f"'default' refused user:auth0|{number}" for number in range(5)]


def test_a_caller_is_named_once_a_minute_whichever_limit_refuses(make, clock, records):
    policy = {
        "plans": {"default": "2/day"},
        "limits": {"search": "1/day"},
        "routes": [{"match": "/search", "limits": ["search"]}],
    }
    app = QuickSite(make(policy))
    assert app.statuses(2, "/search") + app.statuses(2) == [200, 429, 200, 429]
    clock.advance(59.9)
    app.get()
    assert [each.ratelimit_limit for each in records()] == ["search"]
    clock.advance(0.1)
    app.statuses(5)
    assert [each.ratelimit_limit for each in records()] == ["search", "default"]


def test_so_many_callers_are_named_and_the_rest_are_counted(make, clock, records):
    app = QuickSite(make("1/day"))
    for number in range(MOST_NAMED + 30):
        app.statuses(3, peer=address(number))
    assert names(records()) == [f"ip:{address(number)}" for number in range(MOST_NAMED)]
    assert not records("refused_summary")

    clock.advance(60)
    app.get(peer=address(MOST_NAMED))
    [summary] = records("refused_summary")
    assert (summary.ratelimit_repeated, summary.ratelimit_unnamed) == (MOST_NAMED, 60)
    assert "60 of callers beyond the 100" in summary.getMessage()
    assert names(records())[MOST_NAMED:] == [f"ip:{address(MOST_NAMED)}"]


def test_the_count_is_logged_at_closing(make, records):
    app = QuickSite(make("1/day"))
    app.statuses(9)
    app.limiter.close()
    assert [each.ratelimit_repeated for each in records("refused_summary")] == [7]


def test_a_record_carries_its_fields(make, records):
    QuickSite(make({"plans": {"free": "1/minute"}})).statuses(2, user="ann")
    [record] = records()
    assert record.levelno == logging.INFO
    assert {name: value for name, value in vars(record).items() if "ratelimit" in name} == {
        "ratelimit_event": "refused",
        "ratelimit_caller": "user:ann",
        "ratelimit_limit": "free",
        "ratelimit_rate": "1/minute",
    }


def test_a_shadow_limit_hides_no_real_refusal(make, records):
    app = QuickSite(make([{"rate": "1/hour", "shadow": True}, "2/day"]))
    for number in range(MOST_NAMED):
        assert app.statuses(2, peer=address(number)) == [200, 200]
    assert app.statuses(3, user="ann") == [200, 200, 429]
    assert {each.levelno for each in records("would_refuse")} == {logging.WARNING}
    assert (len(records("would_refuse")), names(records())) == (MOST_NAMED, ["user:ann"])


@pytest.mark.parametrize(
    ("id", "shown"),
    [
        ("auth0|5f7c", "auth0|5f7c"),
        ("José 王", "José 王"),
        ("100%s {0}", "100%s {0}"),
        ("ann\r\nERROR forged", r"ann\r\nERROR forged"),
        (r"ann\n", r"ann\\n"),
        ("\x1b[2Jann\x00", r"\x1b[2Jann\x00"),
        ("ann\u202e\u2028\x85", r"ann\u202e\u2028\x85"),
        ("ann\udc80", r"ann\udc80"),
        ("#like-a-digest", r"\x23like-a-digest"),
        ("é" * 128, "é" * 128),
    ],
    ids=range(10),
)
def test_an_id_is_readable_and_stays_one_line_of_text(make, logged, id, shown):
    app = QuickSite(make("1/hour", identify=lambda request: Caller(id)))
    app.statuses(2)
    assert logged("refused") == [f"'default' refused id:{shown}"]
    assert [each.caller for each in app.limiter.top()] == [Caller(id)]


def test_a_long_id_is_a_digest(make, records):
    QuickSite(make("1/hour")).statuses(2, user="x" * 129)
    [name] = names(records())
    assert name.startswith("user:#")
    assert len(name) < 40


@pytest.mark.parametrize(
    ("changes", "hooks"),
    [
        ({"customers": {"acme": {"plan": "default", "api_keys": [KEY]}}}, {}),
        ({"identity": {"api_key": ["header:X-API-Key"], "api_key_plan": "default"}}, {}),
        ({}, {}),
        ({}, {"lookup": Caller}),
        ({}, {"lookup": lambda key: Caller(f"key|{key}")}),
        ({}, {"identify": lambda request: Caller(request.api_key)}),
    ],
    ids=["customer", "gateway", "unknown", "lookup", "part of an id", "identify"],
)
@pytest.mark.parametrize("per", ["caller", "api_key"])
def test_an_api_key_never_appears(site, make, caplog, records, changes, hooks, per):
    app = site(make({"plans": {"default": {"rate": "1/hour", "per": per}}, **changes}, **hooks))
    assert app.statuses(2, "/", {"X-API-Key": KEY}) == [200, 429]
    assert len(records()) == 1
    assert KEY not in all_text(caplog) + repr(app.limiter.top())


def test_nor_does_one_that_limit_by_makes_an_id_of(make, caplog, records):
    def key_of(x_api_key: Annotated[str, fastapi.Header()]):
        return x_api_key

    limiter, app = make("1/hour"), fastapi.FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    app.get("/", dependencies=[limit_by(key_of, Caller)])(lambda: "ok")
    client = TestClient(app, headers={"X-API-Key": KEY})
    assert [client.get("/").status_code for _ in range(2)] == [200, 429]
    assert len(records()) == 1
    assert KEY not in all_text(caplog) + repr(limiter.top())


@pytest.mark.parametrize("per", ["header:X-Account", "query:account", "path:account"])
def test_a_value_that_a_client_chooses_never_appears(make, caplog, records, per):
    policy = {
        "plans": {"default": "unlimited"},
        "limits": {"login": {"rate": "1/hour", "per": per}},
        "routes": [{"match": "/login/{account}", "limits": ["login"]}],
    }
    app, sent = QuickSite(make(policy)), {"x_account": "hunter2", "query": "account=hunter2"}
    statuses = [app.get("/login/hunter2", peer=address(n), **sent).status for n in range(2)]
    assert (statuses, names(records())) == ([200, 429], [f"ip:{address(1)}"])
    assert "hunter2" not in all_text(caplog) + repr(app.limiter.top())


def test_a_direct_calls_key_is_shown_only_if_it_is_known_to_be_no_secret(make, caplog, records):
    policy = {
        "plans": {"default": "1/hour"},
        "limits": {"by_ip": {"rate": "1/hour", "per": "ip"}},
        "customers": {"acme": {"plan": "default", "api_keys": [KEY]}},
    }
    limiter = make(policy)
    shown = [("default", Caller("auth0|5f7c")), ("default", "acme"), ("by_ip", "192.0.2.1")]
    hidden = [("default", "hunter2"), ("by_ip", "hunter3"), ("default", Caller(KEY))]
    for name, key in (shown + hidden) * 2:
        limiter.check(name, key)
    assert names(records())[:3] == ["id:auth0|5f7c", "id:acme", "ip:192.0.2.1"]
    unnamed = [(each.ratelimit_caller, each.getMessage()) for each in records()[3:]]
    assert unnamed == [(None, f"{name!r} refused a direct call") for name in ("default", "by_ip")]
    assert KEY not in all_text(caplog)
    assert "hunter" not in all_text(caplog)
