import dataclasses
import hashlib
import pickle

import pytest

from asgi_ratelimit import Caller, ConfigError, Limiter, WSGIRateLimitMiddleware, limit
from tests.support.sites import PEER

PLANS = {"anonymous": "1/hour", "member": "2/hour", "free": "3/hour", "pro": "4/hour"}
POLICY = {
    "default_plan": "anonymous",
    "plans": PLANS,
    "customers": {
        "881": {
            "plan": "free",
            "api_keys": ["one", f"SHA256:{hashlib.sha256(b'two').hexdigest()}"],
        },
        "acme": {"plan": "pro", "api_keys": ["acme-key", "clé", ""], "override": "50/hour"},
    },
    "identity": {"user_plan": "member"},
}


def capacity(answer):
    return int(answer.headers["x-ratelimit-limit"])


def test_the_first_answer_wins(site, make):
    limiter = make(
        POLICY,
        identify=lambda request: Caller("jwt", "pro") if "x-jwt" in request.headers else None,
        lookup=lambda key: Caller("row", "pro") if key in ("one", "db") else None,
    )
    app = site(limiter)
    assert capacity(app.get("/", {"X-JWT": "1", "X-API-Key": "one"}, user="u")) == 4
    assert capacity(app.get("/", {"X-API-Key": "one"}, user="u")) == 3
    assert capacity(app.get("/", {"X-API-Key": "db"}, user="u")) == 4
    assert capacity(app.get("/", {"X-API-Key": "nobody"}, user="u")) == 2
    assert capacity(app.get("/", {"X-API-Key": "nobody"})) == 1
    assert limiter.peek("member", Caller.from_user("u")).remaining == 1


def test_a_customers_keys_share_one_budget(site, make):
    app = site(make(POLICY))
    ways = [{"X-API-Key": "one"}, {"Authorization": "bEaReR  two "}, {"X-API-Key": " two"}]
    assert [app.get("/", headers).remaining for headers in ways] == [2, 1, 0]


def test_an_override_replaces_the_plans_limits(site, make):
    limiter = make(POLICY)
    assert capacity(site(limiter).get("/", {"X-API-Key": "clé".encode().decode("latin-1")})) == 50
    assert (limiter.check("pro", "acme").remaining, limiter.check("pro", "other").limit) == (48, 4)


@pytest.mark.parametrize("key", ["", "\xff\xfe", "x" * 1_000_000, "sha256:" + "0" * 64], ids=len)
def test_an_odd_key_is_charged_to_its_address(site, make, key):
    assert capacity(site(make(POLICY)).get("/", {"X-API-Key": key})) == 1


def test_keys_in_the_query_and_in_cookies(site, make):
    app = site(make(POLICY | {"identity": {"api_key": ["query:key", "cookie:key"]}}))
    assert capacity(app.get("/?key=one")) == capacity(app.get("/", {"Cookie": "a=b; key=one"})) == 3
    assert capacity(app.get("/", {"X-API-Key": "one"})) == 1


def test_behind_a_gateway_any_key_is_a_caller(site, make):
    seen = []
    identity = {"api_key": "header:X-Key", "api_key_plan": "member"}
    app = site(make(POLICY | {"identity": identity}, on_decision=lambda _, d: seen.append(d)))
    assert [app.statuses(3, "/", {"X-Key": k}) for k in ("s3cret", "acme")] == [[200, 200, 429]] * 2
    assert "s3cret" not in repr(seen)


@pytest.mark.parametrize(
    "identify",
    [lambda request: {}[request.api_key], lambda request: "acme", lambda request: Caller(None)],
)
def test_a_failing_identify_is_logged_without_the_key(site, make, logged, identify):
    app = site(make(POLICY, identify=identify))
    assert [app.get("/", {"X-API-Key": "acme-key"}).remaining for _ in range(3)] == [49, 48, 47]
    [line] = logged("identify failed")
    assert "Traceback" in line and "acme-key" not in line


def test_an_unknown_plan_from_a_hook_is_logged_and_gets_a_503(site, make, logged):
    app = site(make(POLICY, identify=lambda request: Caller("x", "gold\n")))
    assert app.statuses(2) == [503, 503]
    assert len(logged(r"unknown plan 'gold\n'")) == 1


def test_hooks_get_one_view_of_the_request(site, make):
    seen = []
    app = site(make("9/s", identify=seen.append))
    headers = {"X-API-Key": "k", "X-Team": "red", "Cookie": "a=1"}
    app.post("/caf%C3%A9?q=a%20b", headers, root="/api", user="ann")
    [request] = seen
    assert (request.method, request.path, request.ip) == ("POST", "/café", PEER)
    assert (request.api_key, request.user, request.headers["X-TEAM"]) == ("k", "ann", "red")
    assert (dict(request.query), dict(request.cookies)) == ({"q": "a b"}, {"a": "1"})
    assert ("type" in request.raw) == (app.protocol == "asgi")
    with pytest.raises(AttributeError):
        request.path = "/other"


@pytest.mark.parametrize("hook", ["identify", "lookup", "on_refused", "on_decision"])
def test_an_async_hook_under_wsgi_is_an_error(hook):
    async def function(*arguments):
        pass

    with pytest.raises(ConfigError, match=f"{hook} is async"):
        WSGIRateLimitMiddleware(lambda *_: [], limiter=Limiter("1/s", **{hook: function}))


def test_a_caller_is_a_frozen_value():
    caller = Caller(7, "pro", {"team": "red"})
    assert caller == Caller("7", "pro", {"team": "red"}) == pickle.loads(pickle.dumps(caller))
    assert len({Caller("a"), Caller("a"), Caller.from_user("a"), Caller.from_ip("a")}) == 3
    assert dataclasses.replace(Caller.from_user("a"), plan="pro") != Caller("a", "pro")
    with pytest.raises(dataclasses.FrozenInstanceError):
        caller.id = "8"


def limited_per(site, make, per, **options):
    limits = {"x": {"rate": "1/hour", "per": per}}
    policy = POLICY | {"plans": dict.fromkeys(PLANS, "unlimited"), "limits": limits}
    return site(make(policy, **options)).route("/r/{id}", limit("x"))


ONE, TWO, ACME = ({"X-API-Key": key} for key in ("one", "two", "acme-key"))


@pytest.mark.parametrize(
    ("per", "first", "same", "other", "key"),
    [
        ("caller", ("/r/1", ONE), ("/r/2", TWO), ("/r/1", ACME), "881"),
        ("api_key", ("/r/1", ONE), ("/r/2", ONE), ("/r/1", TWO), "one"),
        (
            "api_key",
            ("/r/1", {"X-API-Key": "a"}),
            ("/r/1", {"X-API-Key": "b"}),
            ("/r/1", ONE),
            None,
        ),
        ("ip", ("/r/1", ONE), ("/r/1", ACME), None, PEER),
        ("all", ("/r/1", ONE), ("/r/2", {}), None, "all"),
        ("path:id", ("/r/7", ONE), ("/r/007", ACME), ("/r/8", ONE), "7"),
        ("query:q", ("/r/1?q=a", ONE), ("/r/1?q=%61", ACME), ("/r/1?q=b", ONE), "a"),
        ("query:q", ("/r/1", ONE), ("/r/1?q=&q=", ONE), ("/r/1?q=881", ONE), None),
        ("header:X-T", ("/r/1", {"X-T": "a"}), ("/r/1", ONE | {"x-t": "a"}), ("/r/1", {}), "a"),
        ("header:X-T", ("/r/1", {}), ("/r/1", [("X-T", ""), ("X-T", "")]), None, None),
    ],
)
def test_per(site, make, per, first, same, other, key):
    app = limited_per(site, make, per)
    assert (app.get(*first).status, app.get(*same).status) == (200, 429)
    if other:
        assert app.get(*other).status == 200
    if key:
        app.limiter.reset("x", key)
        assert app.get(*same).status == 200


def test_per_attribute_falls_back_to_the_caller(site, make):
    def identify(request):
        return Caller(request.query["id"], attrs={"team": request.query.get("team")})

    app = limited_per(site, make, "caller.team", identify=identify)
    queries = ["id=a&team=red", "id=b&team=red", "id=red", "id=red", "id=c"]
    assert [app.get(f"/r/1?{query}").status for query in queries] == [200, 429, 200, 429, 200]
