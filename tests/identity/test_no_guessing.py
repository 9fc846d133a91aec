"""A caller who cannot be known is not served as somebody else, and no secret is kept."""

import dataclasses
from urllib.parse import urlencode

import pytest
from fastapi import FastAPI
from starlette.authentication import AuthCredentials, AuthenticationBackend, BaseUser
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, ConfigError, RateLimitMiddleware, limit, set_cost
from tests.support.stores import only_on

POLICY = {
    "plans": {"anonymous": "3/minute", "pro": "50/minute"},
    "default_plan": "anonymous",
    "customers": {"acme": {"plan": "pro", "api_keys": ["acme-key"]}},
}
ACME = {"X-API-Key": "acme-key"}
SECRET = "sk-live-0123456789abcdef"


def broken(_):
    raise RuntimeError("the database is down")


def test_a_failed_lookup_is_a_503(site, make):
    answer = site(make(POLICY, lookup=broken)).get(headers={"X-API-Key": "k"})
    assert (answer.status, answer.headers["retry-after"]) == (503, "1")


def test_the_other_sources_are_tried_when_identify_raises(site, make):
    app = site(make(POLICY, identify=broken))
    assert app.get(headers=ACME).remaining == 49
    app.limiter.ban("acme")
    assert app.get(headers=ACME).status == 403


@pytest.mark.parametrize(
    ("caller", "status"),
    [
        (Caller("ann", " Pro "), 200),
        (Caller("ann", "platinum"), 503),
        (Caller("ann", "pro", limits={"pro": "10/fortnight"}), 503),
    ],
)
def test_a_hooks_plan_and_limits_are_understood_or_refused(site, make, caller, status):
    answer = site(make(POLICY, identify=lambda request: caller)).get()
    assert answer.status == status
    assert status != 200 or answer.remaining == 49


def test_guesses_at_listed_keys_are_rationed(site, make):
    policy = POLICY | {"plans": {"anonymous": "unlimited", "pro": "50/minute"}}
    app = site(make(policy | {"identity": {"unknown_limit": "5/minute"}}))
    statuses = [app.get(headers={"X-API-Key": f"guess-{n}"}).status for n in range(7)]
    assert statuses == [200] * 5 + [429] * 2
    assert app.get(headers=ACME).json()["violated-policies"] == ["identity.unknown_limit"]
    assert app.get(headers=ACME, peer="203.0.113.9").remaining == 49


@pytest.mark.parametrize("values", [("v", "v"), ("v", "other{}"), ("other{}", "v"), ("", "v")])
@pytest.mark.parametrize("kind", ["query", "header"])
def test_a_repeated_value_stays_in_its_budget(site, make, kind, values):
    app = site(make({"limits": {"sms": {"rate": "3/hour", "per": f"{kind}:to"}}}))
    app.route("/sms", limit("sms"))

    def send(number, values):
        pairs = [("to", each.format(number)) for each in values]
        return app.get(f"/sms?{urlencode(pairs)}", pairs, peer=f"203.0.113.{number}").status

    assert [send(number, values) for number in range(10)].count(200) == 3
    assert (send(0, ["v"]), send(0, "abcdefghijklmnopq")) == (429, 400)


@pytest.mark.parametrize(
    "each_value", [{"concurrent": 1}, {"rate": "1/hour", "refund_on": [200]}], ids=str
)
def test_each_of_several_values_gets_its_own_charge_back(site, store, each_value):
    app = site(store.limiter({"limits": {"sms": each_value | {"per": "query:to"}}}))
    app.route("/sms", limit("sms"))
    assert app.statuses(3, "/sms?to=a&to=b") == [200] * 3


def test_each_of_several_values_pays_the_real_cost(site, make):
    app = site(make({"limits": {"sms": {"rate": "10/hour", "per": "query:to", "unit": "cost"}}}))
    app.route("/sms", limit("sms"), handler=lambda: set_cost(4) or 200).get("/sms?to=a&to=b")
    assert [app.limiter.peek("sms", value).remaining for value in "ab"] == [6, 6]


class Namesake(BaseUser):
    is_authenticated, display_name = True, "Ann Smith"

    def __init__(self, id):
        self.id = id


class ByHeader(AuthenticationBackend):
    async def authenticate(self, connection):
        return AuthCredentials(), Namesake(connection.headers["x-user"])


def with_users(limiter, *, is_limiter_inside):
    app = FastAPI()
    app.get("/")(lambda: "ok")
    layers = [
        (RateLimitMiddleware, {"limiter": limiter}),
        (AuthenticationMiddleware, {"backend": ByHeader()}),
    ]
    for layer, options in layers if is_limiter_inside else reversed(layers):
        app.add_middleware(layer, **options)
    return TestClient(app)


def test_users_of_one_display_name_have_a_budget_each(make):
    client = with_users(make("1/hour"), is_limiter_inside=True)
    assert [client.get("/", headers={"x-user": x}).status_code for x in "121"] == [200, 200, 429]


def test_a_user_plan_that_cannot_apply_stops_the_app(make):
    client = with_users(make(POLICY | {"identity": {"user_plan": "pro"}}), is_limiter_inside=False)
    with pytest.raises(ConfigError, match="AuthenticationMiddleware"), client:
        pass


@only_on(["redis"])
def test_no_secret_reaches_the_store_or_the_log(site, store, shared_redis, logged):
    policy = {"plans": {"p": "1/hour"}, "limits": {"login": "5/hour"}}
    limiter = store.limiter(policy, lookup=lambda key: Caller(key))
    assert site(limiter).statuses(2, headers={"X-API-Key": SECRET}) == [200, 429]
    with limiter.attempt("login", SECRET + "!"), limiter.attempt("login", "hunter2"):
        pass
    assert limiter.peek("login", "hunter2").remaining == 4
    kept = str([limiter.top(), shared_redis.call("KEYS", f"{store.prefix}*"), logged()])
    assert "login" in kept
    assert SECRET not in kept and "hunter2" not in kept


def test_a_decision_for_a_caller_with_attributes_becomes_a_dict(make):
    decision = make("1/hour").check("default", Caller("ann", attrs={"team": "blue"}))
    assert dataclasses.asdict(decision)["caller"]["attrs"] == {"team": "blue"}
