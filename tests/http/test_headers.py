import flask
import pytest
from starlette.responses import PlainTextResponse

from asgi_ratelimit import Caller, cost, limit
from tests.support.sites import PEER

pytestmark = pytest.mark.fastapi


def figures(answer):
    return [int(answer.headers[f"x-ratelimit-{name}"]) for name in ("limit", "remaining", "reset")]


def test_an_admission(site, make, clock):
    clock.advance(0.5)
    answer = site(make("1000/minute burst 200")).get()
    assert figures(answer) == [200, 199, int(clock()) + 1]
    assert "retry-after" not in answer.headers


def test_a_refusal(site, make, clock):
    app = site(make({"plans": {"free": "1/3 seconds"}, "reset_header": "seconds"}))
    app.get()
    clock.advance(0.7495)
    refused = app.get()
    assert figures(refused) == [1, 0, 3]
    assert (refused.headers["retry-after"], refused.headers["retry-after-ms"]) == ("3", "2251")
    assert refused.headers["cache-control"] == "no-store"
    assert refused.headers["content-type"] == "application/problem+json"
    assert refused.json() == {
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Rate limit 'free' (1/3 seconds) exceeded. Try again in 3 s.",
        "violated-policies": ["free"],
    }
    assert app.request("HEAD", "/").text == ""


def test_the_limit_with_the_fewest_such_requests_left_speaks(site, make):
    plan = ["100/hour", {"rate": "1/day", "unit": "tokens"}, {"concurrent": 1}]
    app = site(make(plan)).route("/x", cost(20, tokens=1), limit("10/hour"))
    assert figures(app.get("/x"))[:2] == [100, 80]


def test_a_tie_goes_to_the_later_reset(site, make):
    app = site(make({"plans": {"p": ["5/minute", "5/hour"]}, "reset_header": "seconds"}))
    assert figures(app.get()) == [5, 4, 3600]


@pytest.mark.parametrize(
    ("style", "admitted", "refused"),
    [
        ("ietf-12", "a=1;w=20;c=2", "a=1;w=20;c=2"),
        ("ietf-10", "r=1;t=20", "r=1;t=20"),
    ],
)
def test_the_ietf_styles(site, make, style, admitted, refused):
    app = site(make({"plans": {'fr"é': "3/minute burst 3"}, "headers": [style]}))
    app.route("/x", cost(2)).route("/moved", handler=lambda: 302)
    first, second = app.get("/x"), app.get("/x")
    name = '"fr%22%C3%A9"'
    assert first.headers["ratelimit-policy"] == f"{name};q=3;w=60"
    assert first.headers["ratelimit"] == f"{name};{admitted}"
    assert second.headers["ratelimit"] == f"{name};{refused}"
    assert "x-ratelimit-limit" not in first.headers
    assert "ratelimit" not in app.get("/moved").headers


def test_no_style_leaves_only_retry_after(site, make):
    app = site(make({"plans": {"p": "1/minute"}, "headers": []}))
    answers = [app.get(), app.get()]
    assert not [name for answer in answers for name in answer.headers if "ratelimit" in name]
    assert answers[1].headers["retry-after"] == "60"


def responding(app, status, headers):
    if app.protocol == "asgi":
        return PlainTextResponse("own", status, headers)
    return flask.Response("own", status, headers)


def test_the_apps_own_headers_are_neither_doubled_nor_lost(site, make):
    app = site(make("9/minute"))
    theirs = {"X-RateLimit-Limit": "1", "Access-Control-Expose-Headers": "ETag, retry-after"}
    shared = responding(app, 200, theirs)
    app._add("/own", lambda: shared)
    app.get("/own")
    answer = app.get("/own", {"Origin": "https://app.example"})
    assert answer.headers.getlist("x-ratelimit-limit") == ["9"]
    [exposed] = answer.headers.getlist("access-control-expose-headers")
    assert sorted(exposed.lower().split(", ")) == [
        "etag",
        "retry-after",
        *(f"x-ratelimit-{name}" for name in ("limit", "remaining", "reset")),
    ]


def test_on_refused_answers_and_the_headers_are_still_added(site, make):
    app = site(make("0/minute", on_refused=lambda r, d: responding(app, 418, {"X-Plan": d.plan})))
    answer = app.get()
    assert (answer.status, answer.text, answer.headers["x-plan"]) == (418, "own", "default")
    assert answer.headers["x-ratelimit-remaining"] == "0"


@pytest.mark.parametrize("on_refused", [lambda *_: 1 / 0, lambda *_: "not an app"])
def test_a_broken_on_refused_is_logged_and_the_usual_429_is_sent(site, make, logged, on_refused):
    assert site(make("0/minute", on_refused=on_refused)).get().json()["status"] == 429
    assert len(logged("on_refused failed")) == 1


@pytest.mark.parametrize("rate", ["3/minute burst 3", "7/minute burst 3", "1000/hour burst 1000"])
def test_the_ietf_time_is_when_more_is_available(site, make, clock, rate):
    limiter = make({"plans": {"p": rate}, "headers": ["ietf-10"]})
    app = site(limiter)
    app.get()
    clock.advance(1.5)
    left, seconds = (int(part[2:]) for part in app.get().headers["ratelimit"].split(";")[1:])
    clock.advance(seconds - 1)
    assert limiter.peek("p", Caller.from_ip(PEER)).remaining == left
    clock.advance(1)
    assert limiter.peek("p", Caller.from_ip(PEER)).remaining == left + 1


def test_qu_names_only_registered_units(site, make):
    limits = {"t": {"rate": "9/minute", "unit": "tokens"}, "c": {"concurrent": 2}}
    app = site(make({"limits": limits, "headers": ["ietf-12"]}))
    app.route("/x", cost(tokens=1), limit("t"), limit("c"))
    assert sorted(app.get("/x").headers["ratelimit-policy"].split(", ")) == [
        '"c";q=2;qu="concurrent-requests"',
        '"t";q=9;asgi-unit="tokens";w=60',
    ]


@pytest.mark.parametrize(
    "name", ["Retry-After", "retry-after", "Retry-After-Ms", "Cache-Control", "X-RateLimit-Limit"]
)
def test_a_header_that_on_refused_sets_is_kept(site, make, name):
    response = {"asgi": PlainTextResponse, "wsgi": flask.Response}[site.protocol]
    app = site(make("1/hour", on_refused=lambda *_: response("no", 429, {name: "7"})))
    app.get()
    headers = app.get("/", {"Origin": "https://app.example"}).headers
    assert (headers.getlist(name), headers["x-ratelimit-remaining"]) == (["7"], "0")
    assert ("retry-after-ms" in headers) == (name.lower() != "retry-after")
    assert "X-RateLimit-Limit" in headers["access-control-expose-headers"]
