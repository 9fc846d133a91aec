import functools

import pytest

from asgi_ratelimit import ConfigError, cost, exempt, limit

pytestmark = pytest.mark.fastapi

POLICY = {
    "plans": {"default": "100/hour"},
    "limits": {
        "search": "1/hour",
        "model": {"rate": "9/hour", "unit": "tokens"},
        "each": {"rate": "1/hour", "per": "path:id"},
    },
}


def wrapping(view):
    return functools.wraps(view)(lambda **parameters: view(**parameters))


def hiding(view):
    return lambda: view()


def test_marks_return_the_endpoint_unchanged():
    def view():
        pass

    assert cost(2)(view) is limit("1/s")(view) is exempt(view) is view


@pytest.mark.parametrize("marks", [(cost(20), wrapping), (wrapping, cost(20)), (hiding, cost(20))])
def test_marks_work_on_either_side_of_other_decorators(site, make, marks):
    assert site(make(POLICY)).route("/x", *marks).get("/x").remaining == 80


def test_exempt_lifts_everything(site, make):
    answer = site(make("0/hour")).route("/health", exempt).get("/health")
    assert (answer.status, "x-ratelimit-limit" in answer.headers) == (200, False)


def test_a_request_that_reaches_no_endpoint_costs_one(site, make):
    app = site(make(POLICY)).route("/x", cost(20))
    assert (app.request("PUT", "/x").remaining, app.get("/nowhere").remaining) == (99, 98)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_cost_in_another_unit_leaves_the_ordinary_one_alone(site, make, order):
    app = site(make(POLICY)).route("/x", *order([cost(7), cost(tokens=5)]))
    assert app.get("/x").remaining == 93


def test_an_inline_rate_belongs_to_its_endpoint(site, make):
    app = site(make(POLICY)).route("/a", limit("1/hour")).route("/b", limit("1/hour; 5/day"))
    assert [app.get(path).status for path in ("/a", "/b", "/a", "/b")] == [200, 200, 429, 429]


def test_a_cost_may_be_a_function_and_a_request_is_not_served_if_that_fails(site, make, logged):
    app = site(make(POLICY)).route("/x", cost(lambda request: int(request.query["n"])))
    assert [app.get(f"/x?n={n}").status for n in ("7", "5000.0", "-5")] == [200, 500, 500]
    assert app.get().remaining == 92
    assert len(logged("@cost function")) == 1


def test_a_unit_limit_applies_only_where_the_unit_is_declared(site, make):
    app = site(make(["100/hour", {"rate": "9/hour", "unit": "tokens"}]))
    app.route("/chat", cost(tokens=9)).route("/free", cost(0, tokens=0))
    assert [app.get(path).status for path in ("/chat", "/chat", "/free", "/")] == [
        200,
        429,
        429,
        200,
    ]


@pytest.mark.parametrize(
    ("marks", "advice", "status"),
    [
        ((limit("serch"),), "did you mean 'search'", 503),
        ((limit("5/minuet"),), "did you mean 'minute'", 503),
        ((limit("default"),), "is a plan", 503),
        ((limit("1/hour"), limit("2/60m")), "keep the stricter", 503),
        ((limit("1/month"), limit("2/month")), "keep the stricter", 503),
        ((cost(token=1),), "did you mean 'tokens'", 503),
        ((exempt, cost(2)), "@exempt lifts everything", 503),
        ((limit("model"),), "counts only tokens", 200),
        ((limit("each"),), "the path has no {id}", 200),
        ((cost(2), hiding), "lacks functools.wraps", 200),
    ],
)
def test_a_mark_that_cannot_take_effect_is_reported(site, make, logged, marks, advice, status):
    app = site(make(POLICY)).route("/bad", *marks)
    with pytest.raises(ConfigError) as raised:
        app.limiter.validate(app.app)
    assert advice in str(raised.value) and "view" in str(raised.value)
    # With no lifespan to fail, it is logged at the first request.
    assert (app.get("/").status, app.statuses(2, "/bad")[0]) == (200, status)
    assert len(logged(advice)) == 1


def test_a_mark_on_a_wrapper_that_the_router_never_saw(site, make):
    kept = []
    app = site(make(POLICY)).route("/x", lambda view: kept.append(cost(2)(wrapping(view))) or view)
    with pytest.raises(ConfigError, match="put the route's decorator on top"):
        app.limiter.validate(app.app)


@pytest.mark.parametrize("bad", [lambda: cost(-1), lambda: cost(tokens=1.5), lambda: limit(5)])
def test_a_bad_argument_fails_at_once(bad):
    with pytest.raises(ConfigError):
        bad()
