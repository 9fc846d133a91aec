import codecs
import json
from hashlib import sha256

import pytest
import yaml

from asgi_ratelimit import ConfigError, Limiter
from asgi_ratelimit.limiter import engine_of

TEXTS = {
    "toml": """# Café plans
default_plan = "free"
[plans]
free = "${FREE_RATE:-2/minute}"
no = [{ rate = "9/hour", algorithm = "sliding_window" }]
[customers]
007 = { plan = "no", override = "7/hour" }
""",
    "json": """{"default_plan": "free",
"plans": {"free": "${FREE_RATE:-2/minute}",
"no": [{"rate": "9/hour", "algorithm": "sliding_window"}]},
"customers": {"007": {"plan": "no", "override": "7/hour"}}}""",
    "yaml": """# Café plans
default_plan: free
store:
plans:
  free: ${FREE_RATE:-2/minute}
  no:
    - <<: {algorithm: Sliding-Window}
      rate: 9/hour
customers:
  007: {plan: no, override: 7/hour}
""",
}
ALIASES_OF_ALIASES = "a0: &a0 x\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 200}]\n" for n in range(3)
)
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def load(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Limiter.from_file(path)


def mistake(tmp_path, name, content):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, name, content)
    assert name in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_read_alike_however_they_were_saved(tmp_path, kind, saved):
    limiter = load(tmp_path, f"Policy.{kind.upper()}", SAVED_AS[saved](TEXTS[kind]))
    calls = [("free", "x"), ("no", "x"), ("no", "007")]
    assert [limiter.check(*call).limit for call in calls] == [2, 9, 7]


@pytest.fixture(params=["C", "Python"])
def either_yaml_loader(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)


# Each space in these is saved as a no-break space.
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.toml", '# it\'s "é\n[limits]\n "a b" = "2 per minute" # x'),
        ("p.toml", "[limits]\n 'a b' = '''2 per minute''' \n 'c\\' = '1/s' "),
        ("p.toml", '[limits]\n "c\\"#" = """\\ \n  1/s""" \n "a b" = "2/minute"'),
        ("p.json", '{ "limits" : { "c\\"\\\\" : "1/s", "a b" : "2 per minute" } }'),
        ("p.yaml", "# é\U0001f600 it's\nlimits:\n  c'd: 1/s\n  'a b' : &x 2 per minute # x"),
        ("p.yaml", '\ufefflimits: { "a b": "2 per\n  minute" }'),
        ("p.yaml", "limits:\n  a b: >- # x\n    2 per\n    minute\n  c: 1 per\n    second"),
    ],
)
def test_a_no_break_space_is_an_ordinary_space(tmp_path, either_yaml_loader, name, text):
    limiter = load(tmp_path, name, text.replace(" ", "\xa0"))
    assert limiter.check("a b", "x").limit == 2


@pytest.mark.parametrize("kind", TEXTS)
def test_an_escaped_no_break_space_in_an_api_key_is_kept(tmp_path, site, kind):
    keys = f'["k\\u00a01",\xa0"sha256:\xa0{sha256(b"k2").hexdigest()}"]'
    text = {
        "toml": 'plans.p = "1/s"\ncustomers.c = { override = "7/s", api_keys = KEYS }',
        "json": '{"plans": {"p": "1/s"}, "customers": {"c": {"override": "7/s","api_keys":KEYS}}}',
        "yaml": "plans: {p: 1/s}\ncustomers: {c: {override: 7/s, api_keys: KEYS}}",
    }[kind]
    limiter = load(tmp_path, f"p.{kind}", text.replace("KEYS", keys))
    app, as_sent = site(limiter), "k\xa01".encode().decode("latin-1")
    answers = [app.get("/", {"X-API-Key": key}) for key in (as_sent, "k2", "k 1")]
    assert [answer.headers["x-ratelimit-limit"] for answer in answers] == ["7", "7", "1"]


def test_a_no_break_space_may_part_the_hosts_of_a_store(tmp_path):
    text = 'plans.p = "1/s"\nstore = "redis+cluster://a.invalid,\xa0b.invalid"'
    hosts = engine_of(load(tmp_path, "p.toml", text)).policy.store.url.hosts
    assert [host for host, _ in hosts] == ["a.invalid", "b.invalid"]


@pytest.mark.parametrize(("value", "limit"), [("5/minute", 5), ("", 2)])
def test_a_variable_replaces_its_default_unless_empty(tmp_path, monkeypatch, value, limit):
    monkeypatch.setenv("FREE_RATE", value)
    assert load(tmp_path, "p.toml", TEXTS["toml"]).check("free", "x").limit == limit


def test_variables_work_for_numbers_and_switches(monkeypatch):
    monkeypatch.setenv("ON", " False ")
    limiter = Limiter({"enabled": "${ON}", "max_keys": "${KEYS:-10}", "plans": {"p": "0/day"}})
    assert limiter.check("p", "x").limit is None


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("p.toml", '[plans]\na = "1/s"\na = "2/s"', "duplicate key"),
        ("p.json", '{"plans": {"a": "1/s", "a": "2/s"}}', "plans.a: duplicate key"),
        ("p.yaml", "plans:\n  a: 1/s\n  a: 2/s", "plans.a: duplicate key"),
        ("p.json", '{"plans": {"a": "1/s"}, "plans": {"b": "2/s"}}', "plans: duplicate key"),
        ("p.yaml", "plans: {a: 1/s}\nroutes: [{match: /a}]\nroutes: []", "routes: duplicate key"),
        ("p.toml", 'plans = "{}"', "plans: there are no limits"),
        ("p.toml", "[plans]\na = 100/minute", "line 2"),
        ("p.toml", "[plans]\na = \u201c1/s\u201d", "curly quotes"),
        ("p.json", '{"plans": {"a": "1/s",}}', "line 1"),
        ("p.yaml", "plans:\n  a: [1/s\n", "line"),
        ("p.yaml", "plans:\n  a:\n", "plans.a: expected a rate"),
        ("p.toml", b'[plans]\na = "caf\xe9"', "line 2 is not UTF-8"),
        ("p.toml", b"\xef\xbb\xbf[plans]\n\n\xe9", "line 3 is not UTF-8"),
        ("p.yaml", b"plans:\r  a: 1/s\r\n  \xe9: 1/s", "line 3 is not UTF-8"),
        ("p.json", '{"\u010a":\n'.encode("utf-16") + b"\0\xdc", "line 2 is not UTF-8"),
        ("p.toml", "", "there are no limits"),
        ("p.json", "[1]", "expected a table"),
        ("p.ini", "", ".toml, .json or .yaml"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.yaml", "[" * 100_000, "nested too deeply"),
        ("p.yaml", "plans: &a {x: *a}", "nested too deeply"),
        ("p.yaml", "plans: {a: *b}", "line 1: undefined alias"),
        ("p.yaml", "plans:\n  a: &x 1/s\n  b: &x 2/s", "line 3: duplicate anchor"),
        ("p.yaml", "plans: {[a]: 1/s}", "a key must be plain text"),
        ("p.yaml", "plans: {<<: 1/s}", "'<<' needs a table"),
        ("p.yaml", "plans: {a: 1/s}\n---\nplans: {}", "line 2: a second document"),
        ("p.yaml", ALIASES_OF_ALIASES, "more than 5,000,000 values"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, advice):
    assert advice in mistake(tmp_path, name, content)


@pytest.mark.parametrize(
    "text",
    ["plans:\n\ta: 1/s", "plans:\n  a: 1/s\n\tb: 1/s", "plans:\n  a:\n  \t- 1/s", "\tplans: {}"],
)
def test_a_tab_in_yaml_is_named(tmp_path, either_yaml_loader, text):
    message = mistake(tmp_path, "p.yaml", text)
    assert "does not allow a tab" in message
    assert f"line {len(text.splitlines())}," in message


@pytest.mark.parametrize("comment", ["// \u201cfree\u201d\n", "/* free */", "# free\n"])
@pytest.mark.parametrize("text", ["@{}", '{@"a": 1}', '{"a": 1, @"b": 2}', '{"a": [1 @]}', "{} @"])
def test_a_comment_in_json_is_named(tmp_path, text, comment):
    assert "JSON has no comments" in mistake(tmp_path, "p.json", text.replace("@", comment))


def test_a_tab_or_slashes_inside_a_string_are_not_blamed(tmp_path):
    assert "comments" not in mistake(tmp_path, "p.json", '{"store": "redis://h" "a": 1}')
    assert "allow a tab" not in mistake(tmp_path, "p.yaml", 'a: ["b\tc" }')


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"nowhere\.toml: cannot be read"):
        Limiter.from_file(tmp_path / "nowhere.toml")


def test_a_syntax_error_does_not_quote_a_key(tmp_path):
    assert "s3cret" not in mistake(tmp_path, "p.yaml", "customers: {a: {api_keys: [s3cret}")


def test_input_past_the_size_limits_is_refused(tmp_path):
    with (tmp_path / "big.toml").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    with pytest.raises(ConfigError, match="larger than 64 MiB"):
        Limiter.from_file(tmp_path / "big.toml")
    rules = json.dumps({"plans": {"a": "1/s"}, "routes": [{}] * 20_001})
    assert "more than the limit of 20,000" in mistake(tmp_path, "p.json", rules)


def test_a_hundred_thousand_customers_and_five_thousand_rules(site):
    customers = {f"c{n}": {"plan": "pro", "api_keys": [f"k{n}"]} for n in range(100_000)}
    rules = [{"match": f"GET /v1/r{n}/{{id}}", "cost": n, "optional": True} for n in range(5_000)]
    plans = {"free": "1/day", "pro": "10000/day"}
    policy = {"default_plan": "free", "plans": plans, "customers": customers, "routes": rules}
    assert site(Limiter(policy)).get("/v1/r4999/x", {"X-API-Key": "k99999"}).remaining == 5001


def test_a_setting_from_the_program_hides_no_repeated_key(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text("plans: {a: 1/s}\nidentity:\n  deny: 192.0.2.1\n  deny: 192.0.2.2")
    with pytest.raises(ConfigError, match=r"identity\.deny: duplicate key"):
        Limiter.from_file(path, trusted_proxies=["10.0.0.0/8"])


@pytest.mark.parametrize("name", ["plans", "limits", "customers"])
def test_a_null_key_is_absent_whatever_its_table_is_called(name):
    policy = {"limits": {name: {"rate": "3/hour", "burst": None}}}
    limiter = Limiter(policy | {"customers": {name: {"plan": None}}})
    assert limiter.check(name, "x").limit == 3
