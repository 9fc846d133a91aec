"""A response shows its own caller plain words, and shows strangers nothing."""

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from asgi_ratelimit import RateLimitMiddleware, limit

BROWSER = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"


@pytest.mark.parametrize(
    ("name", "value", "is_shared"),
    [
        ("Cache-Control", "public", True),
        ("Cache-Control", "S-MaxAge=60", True),
        ("Cache-Control", "max-age=60", True),
        ("CDN-Cache-Control", "max-age=60", True),
        ("X-Accel-Expires", "60", True),
        ("Cache-Control", "private, max-age=60", False),
        ("Cache-Control", "max-age=0", False),
        ("X-Accel-Expires", "0", False),
    ],
)
def test_a_response_that_a_cache_may_share_has_no_budget(make, name, value, is_shared):
    limiter = make({"plans": {"p": "9/hour"}, "headers": ["x-ratelimit", "ietf-12"]})
    response = TestClient(RateLimitMiddleware(Response(headers={name: value}), limiter)).get("/")
    assert sum("ratelimit" in each for each in response.headers) == (0 if is_shared else 5)


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        (BROWSER, "text/html"),
        ("*/*", "application/problem+json"),
        ("application/json, text/html;q=0.5", "application/problem+json"),
    ],
)
def test_a_browser_is_refused_with_a_page(site, make, accept, kind):
    answer = site(make({"plans": {"<b>": "0/hour"}})).get(headers={"Accept": accept})
    assert (answer.status, answer.headers["content-type"].split(";")[0]) == (429, kind)
    assert kind != "text/html" or "<b>" not in answer.text


def test_a_long_wait_is_given_as_a_date(site, make):
    app = site(make("1/month"))
    detail = [app.get() for _ in range(2)][-1].json()["detail"]
    assert detail.endswith("Try again on 1 December 2023 at 00:00 UTC.")


def test_a_marks_limit_is_named_by_its_route(site, make):
    app = site(make("9/hour")).route("/feedback", limit("1/hour"))
    [name] = [app.get("/feedback") for _ in range(2)][-1].json()["violated-policies"]
    assert name.endswith("/feedback")


def test_a_closed_plan_is_explained_without_a_cost(site, make):
    detail = site(make({"plans": {"expired": "0/minute"}})).get().json()["detail"]
    assert detail == "Your plan does not allow this request. Waiting will not help."


def test_the_one_line_limiter_behind_a_proxy(site, make):
    app = site(make("1/hour", trusted_proxies=["10.0.0.0/8"]))
    statuses = [
        app.get(headers={"X-Forwarded-For": f"203.0.113.{n}"}, peer="10.0.0.1").status
        for n in (1, 2, 1)
    ]
    assert statuses == [200, 200, 429]
