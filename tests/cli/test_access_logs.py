import bz2
import gzip
import json

import pytest

POLICY = {
    "plans": {"p": "unlimited"},
    "customers": {"acme": {"api_keys": ["listed-one"]}},
    "identity": {"trusted_proxies": ["192.0.2.0/24"]},
    "limits": {"closed": "0/minute", "paced": "1/second"},
    "routes": [
        {"match": "POST /login", "limits": ["closed"]},
        {"match": "/paced", "limits": ["paced"]},
    ],
}
NINE = "2026-03-02T09:00:00Z"
REST = '[02/Mar/2026:10:00:00 +0100] "POST /login?next=/ HTTP/1.1" 200 5'
LINE = f"203.0.113.7 - - {REST}\n"
FIELDS = {"time": NINE, "ip": "203.0.113.7", "method": "POST", "path": "/login"}


@pytest.fixture
def replay(cli, write_policy):
    def run(log, *options):
        log = log if isinstance(log, bytes) else log.encode()
        return cli("simulate", write_policy(**POLICY), "-", *options, stdin=log)

    return run


def refusals(result):
    return [(x["caller"], x["first"], x["refused"]) for x in result.json["most_refused"]]


def paced(seconds):
    lines = (json.dumps(FIELDS | {"time": second, "path": "/paced"}) for second in seconds)
    return "\n".join(lines)


@pytest.mark.parametrize(
    "line",
    [
        LINE,
        rf'203.0.113.7 - - {REST} "-" "an \"odd\" [agent]" "0.003"',
        f'example.com:443 203.0.113.7 - - {REST} "-" "curl"',
        f'192.0.2.1 - - {REST} "-" "curl" "198.51.100.1, 203.0.113.7"',
        f"203.0.113.7, 192.0.2.1 - - {REST}",
        f"203.0.113.7 - mallory {REST.replace(' 200 ', ' 401 ')}",
        f'203.0.113.7 - - [{NINE}] "POST http://example.com/login HTTP/2.0" - -',
        {
            "time_local": "02/Mar/2026:09:00:00 +0000",
            "remote_addr": "192.0.2.1",
            "remote_user": "",
            "request": "POST /login HTTP/1.1",
            "status": "200",
            "http_x_forwarded_for": "203.0.113.7",
        },
        {
            "ts": 1772442000.25,
            "request": {
                "remote_ip": "192.0.2.1",
                "method": "POST",
                "uri": "/login",
                "headers": {"X-Forwarded-For": ["203.0.113.7"]},
            },
        },
        {
            "StartUTC": "2026-03-02T09:00:00.123456789Z",
            "ClientHost": "203.0.113.7",
            "ClientUsername": "-",
            "RequestMethod": "POST",
            "RequestPath": "/login",
        },
        FIELDS | {"time": 1772442000_000, "ip": "203.0.113.7:5050", "status": "n/a"},
        FIELDS | {"time": "1772442000000000000", "method": "post"},
        FIELDS | {"time": "2026-03-02 09:00:00,123"},
        FIELDS | {"time": "2026/3/2 9:00:00 UTC"},
        FIELDS | {"time": "Mon, 02 Mar 2026 04:00:00 -0500"},
    ],
)
def test_one_request_as_different_servers_log_it(replay, line):
    result = replay(line if isinstance(line, str) else json.dumps(line), "--json")
    assert refusals(result) == [("ip:203.0.113.7", NINE, 1)]


def test_a_logged_user_is_the_caller(replay):
    assert refusals(replay(f"203.0.113.7 - ann {REST}", "--json")) == [("user:ann", NINE, 1)]


def test_a_field_with_another_name_can_be_named(replay):
    line = json.dumps({"time": NINE, "peer": {"addr": "203.0.113.7"}, "request": "POST /login"})
    assert "--field ip=NAME" in replay(line).out
    assert refusals(replay(line, "--field", "ip=peer.addr", "--json"))[0][0] == "ip:203.0.113.7"


@pytest.mark.parametrize(
    "log",
    [
        gzip.compress(LINE.encode()) * 2,
        gzip.compress((LINE * 2).encode("utf-16")),
        LINE.replace("\n", "\r\n\r\n").encode("utf-8-sig") * 2,
        b"# a comment\n\0\0\0" + LINE.replace("\n", ' "-" "caf\xe9"\r').encode("latin-1") * 2,
        ("\ufeff" + LINE * 2).encode("utf-16-be"),
        LINE.replace("\n", f' "-" "\u2028\x85{"x" * 300_000}"\n').encode() * 2 + b"\x1a",
    ],
    ids=["gzip", "utf-16", "windows", "rotated", "big-endian", "long lines"],
)
def test_however_the_file_was_saved(cli, replay, write_policy, tmp_path, log):
    (tmp_path / "log").write_bytes(log)
    from_file = cli("simulate", write_policy(**POLICY), tmp_path / "log", "--json")
    assert from_file.json == replay(log, "--json").json
    assert (refusals(from_file), from_file.json["warnings"]) == ([("ip:203.0.113.7", NINE, 2)], [])


def test_damaged_and_foreign_archives(replay):
    answer = replay(gzip.compress(LINE.encode() * 5000)[:-20], "--json").json
    assert answer["requests"] > 0
    assert "cut short" in answer["warnings"][0]
    assert "bzcat" in replay(bz2.compress(LINE.encode())).err


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x" * 200_000, "not in the common"),
        (r'192.0.2.1 - - [02/Mar/2026:09:00:00 +0000] "\x16\x03\x01" 400 0', "not a method"),
        (LINE.replace("02/Mar", "31/Feb").strip(), "its time"),
        (json.dumps(FIELDS | {"time": "01/02/2026 09:00:00"}), "its time"),
        (json.dumps(FIELDS | {"time": float("nan")}), "its time"),
        (json.dumps(FIELDS | {"method": "P0ST?"}), "its method"),
        ('{"a":' * 10_000, "not one whole JSON object"),
        (json.dumps([FIELDS]), "JSON array"),
    ],
    ids=range(8),
)
def test_unreadable_lines_are_counted_and_shown(replay, line, reason):
    result = replay(f"{LINE}{line}\n{LINE}", "--json")
    (example,) = result.json["unreadable_lines"]
    assert (result.code, result.json["requests"], result.json["unreadable"]) == (0, 2, 1)
    assert example["line"] == 2
    assert reason in example["reason"]


def test_unreadable_lines_show_no_keys_and_no_escapes(replay):
    lines = ['{"X-Api-Key":"hunter2', "GET /?k=hunter2", "Bearer hunter2", "\x1b[2J[/] listed-one"]
    result = replay("\n".join(lines))
    assert result.code == 1
    assert r"\x1b[2J[/] ***" in result.out
    assert not any(text in result.text for text in ("hunter2", "listed-one", "\x1b"))


def test_unordered_lines_are_replayed_in_order(replay):
    assert replay(paced([3, 1, 2, 0, 10**9, 5, 4]), "--json").json["refused"] == 0


def test_lines_far_out_of_order_make_no_false_burst(replay, monkeypatch):
    monkeypatch.setattr("asgi_ratelimit.cli.access_log.SORTED_LINES", 5)
    answer = replay(paced([*range(1000, 1030), 1, 2, 3]), "--json").json
    assert (answer["refused"], answer["out_of_order"]) == (0, 3)
    assert "sort the log" in answer["warnings"][0]
