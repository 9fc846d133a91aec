"""A bare id reaches the person meant, or the call says what to pass."""

import pytest

from asgi_ratelimit import Caller, limit

PLANS = {"anonymous": "3/minute", "pro": ["50/minute", "100/month"]}
POLICY = {"plans": PLANS, "default_plan": "anonymous"}
ACME = Caller(881, "pro", {"since": "2023-01-20", "team": "blue"})
KEY = {"X-API-Key": "sk-live-0123456789abcdef"}


def lookup(key):
    return ACME if key == KEY["X-API-Key"] else None


def account(id):
    return {"881": ACME, "42": Caller.from_user(42)}.get(id)


def test_account_gives_a_bare_id_its_plan(site, store):
    limiter = store.limiter(POLICY, lookup=lookup, account=account)
    app = site(limiter)
    assert app.get(headers=KEY).status == 200
    limiter.grant("pro", 881, 20)
    assert [(x.limit, x.used) for x in limiter.usage(881)][-1] == (120, 1)
    limiter.ban(881)
    assert app.get(headers=KEY).status == 403
    limiter.unban("881")
    assert app.get(headers=KEY).status == 200


def test_account_reaches_a_signed_in_user(site, make):
    limiter = make(POLICY | {"identity": {"user_plan": "pro"}}, account=account)
    app = site(limiter)
    assert app.get(user="42").remaining == 49
    limiter.reset("pro", 42)
    assert app.get(user="42").remaining == 49
    limiter.ban(42)
    assert app.get(user="42").status == 403


def test_peek_under_a_routes_limit_asks_account(site, make):
    limiter = make(POLICY | {"limits": {"search": "2/hour"}}, account=account)
    app = site(limiter).route("/search", limit("search"))
    app.get("/search", user="42")
    limiter.check("search", "job-7", 2)
    assert [limiter.peek("search", key).remaining for key in (42, "job-7")] == [1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda limiter: limiter.usage(7),
        lambda limiter: limiter.grant("pro", 7, 5),
        lambda limiter: limiter.ban(7),
        lambda limiter: limiter.unban(7),
        lambda limiter: limiter.check("pro", 7),
    ],
)
def test_an_id_that_account_does_not_know(make, call):
    with pytest.raises(ValueError, match="account found nobody"):
        call(make(POLICY, account=account))


async def test_account_may_be_async_and_is_cached_until_invalidated(make):
    asked = []

    async def counting(id):
        asked.append(id)
        return account(id)

    limiter = make(POLICY, account=counting)
    assert [(await limiter.acheck("pro", 881)).remaining for _ in range(2)] == [49, 48]
    await limiter.ainvalidate(881)
    await limiter.ausage(881)
    assert asked == ["881", "881"]


def test_without_account_a_looked_up_customer_is_not_shown_as_anonymous(make):
    with pytest.raises(ValueError, match="pass the whole Caller"):
        make(POLICY, lookup=lookup).usage(881)


@pytest.mark.parametrize("keys", [{"anchor": "caller.since"}, {"per": "caller.team"}], ids=str)
def test_without_account_a_top_up_that_needs_attributes_is_refused(make, keys):
    limiter = make({"plans": {"pro": {"quota": "100/month", **keys}}}, lookup=lookup)
    with pytest.raises(ValueError, match="pass the whole Caller"):
        limiter.grant("pro", 881, 5)


def test_without_account_a_user_who_has_spent_is_found(site, make):
    limiter = make(POLICY | {"identity": {"user_plan": "pro"}})
    app = site(limiter)
    app.get(user="42")
    limiter.grant("pro", 42, 5)
    assert limiter.usage(Caller.from_user(42))[-1].limit == 105
    limiter.ban(42)
    assert app.get(user="42").status == 403
    with pytest.raises(ValueError, match="from_user"):
        limiter.grant("pro", 43, 5)


def test_banning_a_leaked_key_bans_its_owner_and_never_shows_it(site, make, logged):
    limiter = make(POLICY, lookup=lookup)
    limiter.ban(KEY["X-API-Key"])
    assert site(limiter).get(headers=KEY).status == 403
    assert KEY["X-API-Key"] not in str([logged(), limiter.bans()])


def test_usage_leaves_out_limits_that_no_route_uses(make):
    limits = {"login": "5/hour", "search": "9/hour"}
    routes = [{"match": "/search", "limits": ["search"]}]
    usage = make(POLICY | {"limits": limits, "routes": routes}).usage(ACME)
    assert [each.name for each in usage] == ["pro", "pro", "search"]
