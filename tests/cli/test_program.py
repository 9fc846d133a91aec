import subprocess
import sys
from hashlib import sha256

import pytest

COMMANDS = (
    "check",
    "routes",
    "explain",
    "peek",
    "reset",
    "stats",
    "hash-key",
    "schema",
    "simulate",
)


def run_without(module, *arguments):
    program = (
        f"import runpy, sys; sys.modules[{module!r}] = None; "
        "runpy.run_module('asgi_ratelimit.cli', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_without_the_extra_there_is_one_line_on_what_to_install():
    result = run_without("typer", "schema")
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "asgi-wsgi-ratelimit[cli]" in result.stderr


def test_plot_asks_for_its_extra_before_it_reads_the_log(tmp_path):
    result = run_without("matplotlib", "simulate", "p.toml", "a.log", "--plot", tmp_path / "a.png")
    assert result.returncode == 2
    assert "asgi-wsgi-ratelimit[plot]" in result.stderr


def test_no_arguments_lists_the_commands(cli):
    result = cli()
    assert result.code == 2
    assert all(command in result.out for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_gives_usage_errors_as_json(cli, command):
    assert cli(command, "--help").code == 0
    result = cli(command, "--json", "--nonsense")
    assert (result.code, result.json["ok"]) == (2, False)
    assert "--nonsense" in result.json["errors"][0]


def test_text_cannot_act_on_the_terminal(cli, write_policy):
    policy = write_policy(
        plans={"[bold]x[/]": "1/s"}, customers={"\x1b[2J\u202e": {"override": "2/s"}}
    )
    result = cli("check", policy)
    assert "[bold]x[/]" in result.out
    assert r"\x1b[2J\u202e" in result.out
    for each in (result, cli("check", "\x1b[2J[/].toml"), cli("check", "--\x1b[2J")):
        assert "\x1b" not in each.text


@pytest.mark.parametrize(
    "arguments",
    [
        ("hash-key", "hunter2"),
        ("explain", "p.toml", "GET", "/", "--header", "X-API-Key:", "hunter2"),
        ("explain", "p.toml", "GET", "/", "--header", "X-API-Key hunter2"),
        ("stats", "redis://:hunter2@localhost"),
    ],
)
def test_a_misplaced_secret_is_not_repeated(cli, arguments):
    result = cli(*arguments)
    assert result.code == 2
    assert "hunter2" not in result.text


@pytest.mark.parametrize(
    "given", [b"s3cret", b"s3cret\n", b"\xef\xbb\xbfs3cret \r\n", "s3cret\r\n".encode("utf-16")]
)
def test_hash_key_ignores_what_shells_add(cli, given):
    assert cli("hash-key", stdin=given).out == f"sha256:{sha256(b's3cret').hexdigest()}\n"


def test_a_hashed_key_identifies_its_customer(cli, write_policy):
    digest = cli("hash-key", "--json", stdin="clé".encode()).json["digest"]
    policy = write_policy(plans={"p": "1/s"}, customers={"acme": {"api_keys": [digest]}})
    answer = cli("explain", policy, "GET", "/", "-H", "X-API-Key: clé", "--json").json
    assert answer["caller"] == "id:acme"


@pytest.mark.parametrize("given", [b"", b" \n", b"a\nb", b"\xff", b"k" * 9000, b"sha256:00"])
def test_hash_key_refuses_what_could_never_match(cli, given):
    result = cli("hash-key", stdin=given)
    assert (result.code, result.out) == (2, "")


@pytest.mark.parametrize("module", ["asgi_ratelimit", "asgi_ratelimit.cli"])
def test_it_runs_as_a_module(module):
    command = [sys.executable, "-m", module, "no-such-command"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "asgi-ratelimit --help" in result.stderr
