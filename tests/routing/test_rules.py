import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, ConfigError, cost, exempt, limit

pytestmark = pytest.mark.fastapi

BASE = {
    "default_plan": "free",
    "plans": {"free": "100/hour", "internal": "unlimited", "small": "10/hour"},
    "limits": {"once": "1/hour", "twice": "2/hour"},
}


@pytest.fixture
def ruled(site, make):
    def build(*rules, **options):
        return site(make(BASE | {"routes": [{"optional": True} | x for x in rules]}, **options))

    return build


@pytest.mark.parametrize(
    ("match", "method", "path", "matches"),
    [
        ("get, post /a", "POST", "/a", True),
        ("GET /a", "HEAD", "/a", True),
        ("GET /a", "POST", "/a", False),
        ("WS /a", "GET", "/a", False),
        ("/a/", "GET", "/a", True),
        ("/a", "GET", "/a/", True),
        ("/a/b", "GET", "//a//b", True),
        ("/a", "GET", "/%61", True),
        ("/a", "GET", "/a%0A", True),
        ("/a", "GET", "/ab", False),
        ("/é", "GET", "/%C3%A9", True),
        ("/a/{id:int}", "GET", "/a/007", True),
        ("/a/{id:int}", "GET", "/a/+7", True),
        ("/a/{id:int}", "GET", "/a/me", False),
        ("/a/{x:float}", "GET", "/a/-1.5e3", True),
        ("/a/{x:float}.json", "GET", "/a/1.json", True),
        ("/a/{x:float}", "GET", "/a/e", False),
        ("/a/{x:uuid}", "GET", "/a/urn:uuid:12345678-1234-5678-1234-567812345678", True),
        ("/a/{x:uuid}", "GET", "/a/" + "A" * 32, True),
        ("/a/{x:uuid}", "GET", "/a/" + "A" * 31, False),
        ("/a/{name}.json", "GET", "/a/x.json", True),
        ("/a/{id}", "GET", "/a/1/2", False),
        ("/a/{rest:path}", "GET", "/a/1/%0A/2", True),
        ("/a/{rest:path}", "GET", "/a", True),
        ("/a/{rest:path}", "GET", "/ab", False),
        ("/{rest:path}", "GET", "/", True),
        ("/", "GET", "/", True),
    ],
)
def test_what_a_rule_matches(ruled, match, method, path, matches):
    app = ruled({"match": match, "cost": 20})
    assert app.request(method, path).remaining == (80 if matches else 99)


def test_the_first_match_wins(ruled):
    app = ruled({"match": "/{x}/b", "cost": 20}, {"match": "/a/{y}", "cost": 30})
    assert [app.get(path).remaining for path in ("/a/b", "/a/c")] == [80, 50]


def test_a_named_limit_is_one_budget_across_its_routes(ruled):
    app = ruled({"match": ["/a", "/b"], "limits": "twice"}).route("/c", limit("twice"))
    assert [app.get(path).status for path in ("/a", "/c", "/b")] == [404, 200, 429]


def test_a_rule_overrides_marks_and_its_limits_add_to_them(ruled):
    app = ruled(
        {"match": "/a", "cost": 2, "limits": ["twice"]},
        {"match": "/b", "exempt": True},
        {"match": "/c", "exempt": False},
        {"match": "/d", "limits": ["once"]},
    )
    app.route("/a", cost(50), limit("twice"), limit("9/hour")).route("/b", cost(500))
    app.route("/c", exempt).route("/d", exempt)
    assert app.statuses(3, "/a") == [200, 200, 429]
    assert "x-ratelimit-limit" not in app.get("/b").headers
    assert app.statuses(2, "/d") == [200, 429]
    assert app.get("/c").remaining == 95


@pytest.mark.parametrize("lifts", [{"cost": 0}, {"plan": "internal"}])
def test_cost_zero_and_unlimited_lift_only_the_plan(ruled, lifts):
    app = ruled({"match": "/a", "limits": ["once"]} | lifts, identify=lambda r: Caller("a"))
    app.route("/a").limiter.check("free", "a", 100)
    assert app.statuses(2, "/a") == [200, 429]


def test_a_rules_plan_replaces_the_callers(ruled):
    app = ruled({"match": "/a", "plan": "small"})
    assert (app.get("/a").remaining, app.get("/").remaining) == (9, 99)


def test_a_rule_that_matches_no_route_stops_the_app(ruled):
    rules = ["/usres/{id}", "PUT /users/{id}", "GET /users/me", "/{any}/{id:int}", "/{rest:path}"]
    app = ruled(*({"match": x, "cost": 2, "optional": False} for x in rules)).route("/users/{id}")
    with pytest.raises(ConfigError, match=r"'/usres/\{id\}' matches no route") as raised:
        app.limiter.validate(app.app)
    assert [f"routes[{n}]" in str(raised.value) for n in range(5)] == [True] * 2 + [False] * 3
    with pytest.raises(ConfigError, match="optional = true"):
        if app.protocol == "asgi":
            TestClient(app.app).__enter__()
        app.get()
