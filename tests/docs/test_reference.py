"""The public surface: as released, as the code has it, and as the reference lists it.

Programs depend on each line of RELEASED. Add to it, and change a line only by adding an optional
argument.
"""

import inspect
import re
from importlib import import_module

import pytest

from asgi_ratelimit import Caller, ConfigError, Limiter
from asgi_ratelimit.policy import schema
from tests.support.pages import ROOT, Page
from tests.support.sites import AsgiSite

OPTIONS = (
    "store=None, prefix=None, identify=None, lookup=None, account=None, on_refused=None, "
    "on_decision=None, on_threshold=None, on_settled=None, clock=None, "
    "store_credentials=None, trusted_proxies=None"
)
TRANSPORT = "(limiter, name, *, key='all', cost=None, timeout=None, transport=None)"
RELEASED = {
    "asgi_ratelimit": f"""
        Caller(id, plan=None, attrs=None, limits=None)
        Caller.attrs; Caller.id; Caller.limits; Caller.plan
        Caller.from_ip(address); Caller.from_user(id)
        ConfigError(*problems)
        Ban(caller, remaining, reason); Ban.caller; Ban.reason; Ban.remaining; Decision.banned
        Decision; Decision.allowed; Decision.caller; Decision.degraded; Decision.limit
        Decision.name; Decision.plan; Decision.remaining; Decision.reset_after
        Decision.retry_after; Decision.unit; Decision.violated; Decision.would_refuse
        Limiter(policy, *, {OPTIONS})
        Limiter.from_file(path, *, {OPTIONS})
        Limiter.acquire(name, key, cost=1, *, timeout=None, **units)
        Limiter.aacquire(name, key, cost=1, *, timeout=None, **units)
        Limiter.attempt(name, key)
        Limiter.ban(key, seconds=None, *, reason=None); Limiter.unban(key); Limiter.bans()
        Limiter.aban(key, seconds=None, *, reason=None); Limiter.aunban(key); Limiter.abans()
        Limiter.check(name, key, cost=1, **units); Limiter.acheck(name, key, cost=1, **units)
        Limiter.close(); Limiter.aclose()
        Limiter.hold(name, key, cost=1, *, timeout=None, **units)
        Limiter.throttle(name, key='all', cost=1, *, timeout=None, **units)
        Limiter.invalidate(key=None); Limiter.ainvalidate(key=None)
        Limiter.grant(name, key, amount=0, *, id=None, expires=None, **units)
        Limiter.agrant(name, key, amount=0, *, id=None, expires=None, **units)
        Limiter.adjust(name, key, amount=0, *, id=None, **units)
        Limiter.aadjust(name, key, amount=0, *, id=None, **units); StoreUnavailable(message)
        Limiter.history(key, *, since=None); Limiter.ahistory(key, *, since=None)
        Spend(id, name, unit, start, end, included, granted, overage, closed)
        Spend.id; Spend.name; Spend.unit; Spend.start; Spend.end; Spend.closed
        Spend.included; Spend.granted; Spend.overage
        Limiter.pause(name, key, seconds); Limiter.apause(name, key, seconds)
        Limiter.peek(name, key); Limiter.apeek(name, key)
        Limiter.reset(name, key); Limiter.areset(name, key)
        Limiter.stats(name); Limiter.astats(name)
        Limiter.top(n=10, *, by='denied'); Limiter.atop(n=10, *, by='denied')
        Limiter.usage(key); Limiter.ausage(key)
        Limiter.validate(app)
        RateLimitExceeded(decision)
        RateLimitMiddleware(app, limiter); WSGIRateLimitMiddleware(app, limiter)
        Request; Request.api_key; Request.cookies; Request.headers; Request.ip; Request.method
        Request.path; Request.query; Request.raw; Request.user
        Activity(caller, allowed, denied); Activity.allowed; Activity.caller; Activity.denied
        Stats(name, rate, algorithm, allowed, denied, keys)
        Stats.algorithm; Stats.allowed; Stats.denied; Stats.keys; Stats.name; Stats.rate
        Usage(name, rate, unit, limit, used, remaining, reset_after, \
reserved=0, credit=0, overage=0)
        Usage.limit; Usage.name; Usage.rate; Usage.remaining; Usage.reset_after; Usage.unit
        Usage.reserved; Usage.credit; Usage.overage
        Usage.used; Decision.limits; current_decision()
        add_cost(n=0, **units); set_cost(n=None, **units)
        charge(name, cost=1, **units); acharge(name, cost=1, **units)
        cost(n=1, **units); exempt(endpoint); limit(name_or_rate)
    """,
    "asgi_ratelimit.django": "RateLimitMiddleware(get_response)",
    "asgi_ratelimit.fastapi": "document_limits(app, limiter); limit_by(dependency, to_caller)",
    "asgi_ratelimit.httpx": f"""
        AsyncRateLimitTransport{TRANSPORT}; RateLimitTransport{TRANSPORT}
        OutboundLimitExceeded(decision, *, request=None)
    """,
    "asgi_ratelimit.httpx2": f"""
        AsyncRateLimitTransport{TRANSPORT}; RateLimitTransport{TRANSPORT}
        OutboundLimitExceeded(decision, *, request=None)
    """,
    "asgi_ratelimit.opentelemetry": "Metrics(*, meter_provider=None)",
    "asgi_ratelimit.prometheus": "Metrics(*, registry=None)",
    "asgi_ratelimit.testing": """
        FakeClock(start=None); FakeClock.advance(seconds); clear(limiter, force=False)
        disabled(limiter)
    """,
}
# Users are given these, and never build them.
GIVEN = {"Decision", "Request"}
# The reference says that each argument of these is an attribute.
RECORDS = {"Activity", "Ban", "Caller", "Spend", "Stats", "Usage"}
# What Django looks for on a middleware. Inherited members, such as httpx's, are left out too.
FOR_DJANGO = {"async_capable", "sync_capable", "process_exception"}


def released(module):
    return sorted(each.strip() for each in re.split(r"[;\n]", RELEASED[module].strip()))


def spelled(name, value):
    if name in GIVEN or not callable(value):
        return name
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    return name + str(inspect.Signature(parameters))


def in_the_code(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield spelled(name, value)
        if inspect.isclass(value):
            inherited = {each for base in value.__bases__ for each in dir(base)}
            for member in set(dir(value)) - inherited - FOR_DJANGO:
                if not member.startswith("_"):
                    yield spelled(f"{name}.{member}", getattr(value, member))


@pytest.mark.parametrize("module", RELEASED)
def test_the_code_has_exactly_the_released_names(module):
    assert sorted(in_the_code(import_module(module))) == released(module)


def in_the_reference(module):
    """The names in a module's tables, with what the page abbreviates spelled out."""
    sections = Page("docs/api.md").text.split("\n## ")[1:]
    [section] = [each for each in sections if f"`{module}`" in each.splitlines()[0]]
    tables = "".join(re.findall(r"^\| Name \|.*\n(?:\|.*\n)+", section, re.MULTILINE))
    cells = "".join(re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE))
    options = ""
    for entry, has_twin in re.findall("`(.*?)`( †)?", cells):
        entry = entry.replace("…)", options)  # those of the entry above
        options = entry.partition("*, ")[2]
        yield entry
        name, _, arguments = entry.removesuffix(")").partition("(")
        if has_twin:
            yield re.sub(r"(\w+\()", r"a\1", entry, count=1)
        if name in RECORDS:
            yield from (f"{name}.{each.partition('=')[0]}" for each in arguments.split(", "))


@pytest.mark.parametrize("module", RELEASED)
def test_the_reference_lists_exactly_the_released_names(module):
    assert sorted(in_the_reference(module)) == released(module)


def test_no_module_that_says_it_is_public_is_left_out():
    public = [
        p for p in (ROOT / "asgi_ratelimit").glob("*.py") if "__all__" in p.read_text("utf-8")
    ]
    assert {f"asgi_ratelimit.{p.stem}".removesuffix(".__init__") for p in public} == set(RELEASED)


def test_a_hold_and_a_throttle_have_only_their_documented_members():
    limiter = Limiter("1/minute", store="memory://")
    hold, throttle = limiter.hold("default", "ann"), limiter.throttle("default")
    with hold as held:
        members = [spelled(name, getattr(held, name)) for name in dir(held) if name[0] != "_"]
    assert members == ["add_cost(n=0, **units)", "decision", "set_cost(n=None, **units)"]
    assert [name for name in dir(hold) + dir(throttle) if name[0] != "_"] == []


def test_the_twin_of_each_method_is_async():
    twins = [name for name in vars(Limiter) if f"a{name}" in vars(Limiter)]
    waiting = [
        name for name in vars(Limiter) if inspect.iscoroutinefunction(getattr(Limiter, name))
    ]
    assert {name for name in waiting if name[0] != "_"} == {f"a{name}" for name in twins}


def test_an_attempt_has_only_its_two_members():
    with Limiter("1/minute").attempt("default", "ann") as attempt:
        assert [name for name in dir(attempt) if name[0] != "_"] == ["decision", "succeeded"]


@pytest.mark.parametrize(
    ("section", "table", "keys"),
    [
        (
            "Top level",
            schema.PolicyFile,
            "$schema customers default_plan enabled fallback_share headers identity limits "
            "max_keys max_waiters on_store_error plans prefix reload reset_header routes shadow "
            "store store_timeout",
        ),
        (
            "A limit",
            schema.LimitTable,
            "alert_at algorithm anchor ban burst concurrent fair max_wait overage per plans quota "
            "rate refund_on refundable rollover shadow timezone unit",
        ),
        ("A customer", schema.CustomerTable, "api_keys attrs override plan"),
        ("A route rule", schema.RouteRuleTable, "cost exempt limits match optional plan"),
        (
            "Identity",
            schema.IdentityTable,
            "allow api_key api_key_plan deny forwarded_header ipv6_prefix lookup_timeout "
            "lookup_ttl trusted_proxies unknown_limit user_plan",
        ),
    ],
)
def test_policy_keys(section, table, keys):
    accepted = sorted(field.alias or name for name, field in table.known_keys.items())
    listed = sorted(row[0].strip("`") for row in Page("docs/policy.md").table_under(section))
    assert accepted == listed == keys.split()


def test_a_call_that_cannot_be_decided_is_caught_as_a_config_error(make):
    limiter = make([{"quota": "9/month", "anchor": "caller.since"}])
    with pytest.raises(ConfigError) as raised:
        limiter.check("default", Caller("ann", attrs={"since": "not a date"}))
    assert f"`{raised.typename}`" in Page("docs/api.md").text
    assert raised.typename == "CannotDecide"


def test_the_keys_of_a_ban():
    assert sorted(schema.BanTable.known_keys) == ["after", "duration"]


def test_the_spellings_of_rates_and_durations():
    rates, durations, _ = (row[1] for row in Page("docs/policy.md").table_under("Values"))
    limits = [Limiter(rate).peek("default", "ann").limit for rate in re.findall("`(.*?)`", rates)]
    assert limits == [100, 100, 100, 5, 10, 1000, 10, 20, 10, 0, None]
    periods = [f"1/{duration}" for duration in re.findall("`(.*?)`", durations)]
    seconds = [Limiter(rate).check("default", "ann").reset_after for rate in periods]
    assert seconds == [0.25, 1.5, 900, 7200, 30 * 86400, 7 * 86400]


def test_the_policy_in_yaml(read):
    read("docs/policy.md")
    site = AsgiSite(Limiter.from_file("ratelimit.yaml")).route("/export")
    assert site.request("POST", "/export").remaining == 80
