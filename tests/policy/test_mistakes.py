import pytest

from asgi_ratelimit import ConfigError, Limiter

BASE = {"plans": {"free": "10/minute"}, "limits": {"search": "1/second"}}


def message(**changes):
    with pytest.raises(ConfigError) as raised:
        Limiter(BASE | changes)
    return str(raised.value)


def test_every_mistake_is_listed_with_its_place_and_fix():
    text = message(
        stroe="memory://",
        default_plan="fre",
        plans={"free": {"rate": "2/minuet", "algoritm": "gcra"}, "pro": "${NO_SUCH_VARIABLE}"},
        customers={"a": {"plan": "pr", "api_keys": ["s3cret"]}, "b": {"api_keys": ["s3cret"]}},
        routes=[{"match": "/a/{x}", "limits": ["serch"]}, {"match": "GET /a/1", "cost": -1}],
        identity={"trusted_proxies": ["10.0.0.0/88"]},
    )
    assert set(text.split("\n  - policy: ")) == {
        "11 mistakes:",
        "stroe: unknown key; did you mean 'store'?",
        "default_plan: unknown plan 'fre'; did you mean 'free'?",
        "plans.free.algoritm: unknown key; did you mean 'algorithm'?",
        "plans.free.rate: unknown unit of time 'minuet'; did you mean 'minute'?",
        "plans.pro: the variable NO_SUCH_VARIABLE is not set; set it, or write "
        "${NO_SUCH_VARIABLE:-default}",
        "customers.a.plan: unknown plan 'pr'; did you mean 'pro'?",
        "customers.b.api_keys[0]: this API key also belongs to customers.a; give each customer "
        "keys of their own",
        "routes[0].limits[0]: unknown named limit 'serch'; did you mean 'search'?",
        "routes[1].cost: a cost must be a whole number from 0 to 1,000,000,000,000, not -1",
        "routes[1].match: 'GET /a/1' is hidden by routes[0] ('/a/{x}'), as the first match wins; "
        "move it above that rule, or merge the two",
        "identity.trusted_proxies[0]: '10.0.0.0/88' is not an address or network; write one like "
        "'10.0.0.0/8'",
    }


def limit(**table):
    return {"limits": {"x": {"rate": "1/s"} | table}}


def rule(**table):
    return {"routes": [{"match": "/a"} | table]}


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"plans": {"a": "1/s", "b": "2/s"}}, "default_plan: with several plans"),
        ({"plans": {"search": "1/s"}}, "a plan has this name too"),
        ({"plans": {"a": []}}, "list 1 to 32"),
        ({"plans": {"a": "1/s", "store": "redis://db"}}, "plans.store: this is a setting"),
        ({"limits": {"store_timeout": "250ms"}}, "move it above the first"),
        ({"routes": {"match": "/a"}}, "use [[double brackets]]"),
        ({"routes": [{"match": "/a", "limits": "5/minute"}]}, "is a rate, not a name"),
        ({"plans": {"a": ["unlimited", "1/s"]}}, "cannot stand beside"),
        ({"plans": {"a\nb": "1/s"}}, r"plans.'a\nb': a name needs"),
        ({"plans": {"a": {"rate": "1/s", "per": "header:X"}}}, "use a named limit"),
        ({"plans": {"a": {"rate": "1/s", "plans": {"a": "2/s"}}}}, "only a named limit"),
        ({"plans": {"a": {"burst": 2}}}, "has no rate"),
        (limit(algorithm="fixed_window"), "did you mean 'sliding_window'"),
        (limit(algorithm="sliding_window", burst=2), "has no burst"),
        (limit(rate="1/s burst 2", burst=3), "no burst of its own"),
        (limit(burst=True), "expected a number"),
        (limit(per="user"), "limits.x.per: unknown value 'user'"),
        (limit(unit="request"), "did you mean 'requests'"),
        (limit(unit="two words"), "one plain word"),
        (limit(refund_on=["ok"]), "like 302 or '2xx'"),
        (limit(concurrent=2), "does not go with concurrent"),
        (limit(max_wait=5), "write '5s' or '5ms'"),
        (limit(plans={"gold": "2/s"}), "limits.x.plans.gold: unknown plan"),
        (rule(match="a"), "must start with '/'"),
        (rule(match="GTE /a"), "did you mean 'GET'"),
        (rule(match="/a/*"), "{path:path}"),
        (rule(match="/a/<id>"), "as '{name}'"),
        (rule(match="/a/{id:integer}"), "did you mean 'int'"),
        (rule(match="/a?x=1"), "remove the query"),
        (rule(match="/a, /b"), "as a list"),
        (rule(match=[]), "match: missing"),
        (rule(exempt=True, cost=2), "lifts everything"),
        (rule(cost={"tokens": 5}), "no limit uses the unit 'tokens'"),
        (rule(cost=1.5), "whole number"),
        (rule(plan="gold"), "routes[0].plan: unknown plan"),
        (rule(limits=["free"]), "is a plan, not a named limit"),
        (rule(limits=["x"]) | limit(per="path:id"), "the path has no {id}"),
        ({"identity": {"api_key_plan": "free"}}, "name the one source"),
        ({"identity": {"api_key": "X-API-Key"}}, "header:NAME"),
        ({"identity": {"user_plan": "gold"}}, "identity.user_plan: unknown plan"),
        ({"identity": {"ipv6_prefix": 129}}, "from 1 to 128"),
        ({"customers": {"a": {"api_keys": ["sha256:abc"]}}}, "64 hex digits"),
        ({"customers": {"a": "free"}}, "customers.a: expected a table"),
        ({"headers": ["ietf-10", "ietf-12"]}, "keep one"),
        ({"on_store_error": "ignore"}, "choose from 'allow', 'deny', 'fallback'"),
        ({"fallback_share": 0}, "greater than 0"),
        ({"enabled": "maybe"}, "expected true or false"),
        ({"store_timeout": "0"}, "would always expire"),
        ({"prefix": "a{b}"}, "prefix: use"),
        ({"prefix": "${A"}, "write a variable as"),
        ({"reload": True}, "no file to follow"),
        ({"store": "reddis://host"}, "did you mean 'redis'"),
        ({"store": "localhost:6379"}, "not a URL"),
        ({"store": "file://relative"}, "three slashes"),
        ({"store": "redis://a:1,b:2"}, "redis+cluster://"),
        ({"store": "redis+sentinel://a:1"}, "name the monitored service"),
        ({"store": "redis://a?socket_timeout=1"}, "store_timeout"),
        ({"store": "redis://a?ssl_cert_reqs=none"}, "needs TLS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_reported_once_with_its_fix(changes, advice):
    text = message(**changes)
    assert advice in text
    assert "mistakes:" not in text


@pytest.mark.parametrize(
    ("earlier", "later", "hidden"),
    [
        (["/a"], "/a/", True),
        (["GET /a"], "HEAD /a", True),
        (["GET /a", "POST /a"], "GET,POST /a", True),
        (["/{p:path}"], "GET /a/{b}", True),
        (["/a/{x}"], "/a/{y:int}", True),
        (["/a/{x:int}"], "/a/7", True),
        (["GET /a"], "/a", False),
        (["/a/{x:int}"], "/a/me", False),
        (["/a/{x:int}"], "/a/{y}", False),
        (["/a/{x}"], "/a/{p:path}", False),
        (["/a/7"], "/a/{x}", False),
    ],
)
def test_a_rule_that_earlier_ones_hide(earlier, later, hidden):
    routes = [{"match": each, "cost": 2} for each in (*earlier, later)]
    if hidden:
        assert "is hidden by" in message(routes=routes)
    else:
        assert Limiter(BASE | {"routes": routes}).check("free", "a")
