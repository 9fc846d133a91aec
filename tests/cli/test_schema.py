import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

EXAMPLE = Path(__file__).parents[2] / "examples/fastapi_app/ratelimit.toml"


@pytest.fixture
def validator(cli):
    schema = cli("schema").json
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_example_policy_fits(validator):
    assert validator.is_valid(tomllib.loads(EXAMPLE.read_text()))


@pytest.mark.parametrize(
    "policy",
    [
        {"$schema": "schema.json", "enabled": "${UNSET:-true}", "max_keys": "${UNSET:-5}"},
        {"on_store_error": "${UNSET:-deny}", "fallback_share": "${UNSET:-0.5}"},
        {"headers": ["${UNSET:-ietf-12}"], "identity": {"ipv6_prefix": "${UNSET:-56}"}},
        {"headers": "IETF-10", "reload": " Yes", "shadow": 0, "max_waiters": "1_0", "prefix": 7},
        {"headers": "", "store": None, "identity": None, "reset_header": "Seconds"},
        {"limits": {"a": {"rate": "1/s", "algorithm": "Sliding Window", "refund_on": 302}}},
        {"limits": {"a": [{"rate": "1/s", "burst": "${UNSET:-2}", "max_wait": 0}, "9/day"]}},
        {"limits": {"a": {"concurrent": "${UNSET:-2}", "plans": {"p": 5}, "shadow": "off"}}},
        {"limits": {"a": {"rate": "1/s", "algorithm": "${UNSET:-gcra}", "unit": None}}},
        {"routes": [{"match": "/a", "cost": "${UNSET:-2}"}, {"match": ["/b"], "exempt": "on"}]},
        {"limits": {"a": {"rate": "1/s", "ban": {"after": "3/s", "duration": "1h"}}}},
        {
            "routes": [{"match": "/a", "optional": True}],
            "fallback_share": None,
            "max_keys": "1,000",
        },
        {"identity": {"deny": "192.0.2.0/24"}},
        {"routes": [{"match": "/a", "cost": {"cost": "2"}}, {"match": "/b", "cost": 2.0}]},
        {"customers": {"7": {"api_keys": 12345, "override": {"rate": "1/s", "burst": "3"}}}},
    ],
)
def test_what_loads_fits(cli, write_policy, validator, policy):
    policy = {"plans": {"p": "10/minute"}, **policy}
    assert cli("check", write_policy(**policy)).err == ""
    assert validator.is_valid(policy)


@pytest.mark.parametrize(
    "policy",
    [
        {"stoer": ""},
        {"plans": {"p": {"rate": "1/s", "brust": 1}}},
        {"limits": {"a": [{"rate": "1/s", "brust": 1}]}},
        {"customers": {"a": {"keys": []}}},
        {"customers": {"a": {"override": {"rat": "1/s"}}}},
        {"routes": [{"match": "/", "costs": 1}]},
        {"identity": {"proxies": []}},
        {"plans": {"p": 100}},
        {"plans": {"p": {"rate": "1/s", "algorithm": "fixed_window"}}},
        {"plans": {"p": {"rate": "1/s", "ban": {"after": "3/s"}}}},
        {"plans": {"p": {"rate": "1/s", "ban": {"after": "3/s", "duration": "1h", "for": 1}}}},
        {"enabled": "maybe"},
        {"max_keys": "many"},
    ],
)
def test_unknown_keys_and_wrong_values_do_not_fit(validator, policy):
    assert not validator.is_valid({"plans": {"p": "1/s"}, **policy})


def test_no_default_is_stated_where_the_limiter_works_one_out(validator):
    schema = validator.schema
    assert "default" not in schema["properties"]["fallback_share"]
    assert "default" not in schema["$defs"]["LimitTable"]["properties"]["algorithm"]
    rule = schema["properties"]["routes"]["anyOf"][0]["items"]
    assert rule["properties"]["optional"]["default"] is False


def test_a_quota_fits(validator):
    quota = {"quota": "5/month", "timezone": "UTC", "anchor": "caller.since", "alert_at": ["80%"]}
    assert validator.is_valid({"plans": {"p": quota}})
    assert not validator.is_valid({"plans": {"p": {"rate": "5/day", "algorithm": "quota"}}})
