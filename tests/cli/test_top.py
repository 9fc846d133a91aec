import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import closing
from uuid import uuid4

import pytest

from asgi_ratelimit import Limiter
from asgi_ratelimit.cli import incidents
from tests.support.pages import ROOT
from tests.support.quick_site import QuickSite
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually

POLICY = {"store_timeout": "10s", "plans": {"default": "3/day"}}


@pytest.fixture(params=["file", "redis"])
def policy(request, write_policy, tmp_path):
    is_file = request.param == "file"
    store = f"file://{tmp_path}/store" if is_file else request.getfixturevalue("cli_redis").url
    return write_policy(**POLICY, store=store, prefix=uuid4().hex)


@pytest.fixture
def between_updates(monkeypatch):
    """Runs one of the steps in place of each pause of `--watch`, and then presses Ctrl-C."""

    def plan(*steps):
        left = list(steps)

        class Time:
            strftime = staticmethod(time.strftime)

            @staticmethod
            def sleep(seconds):
                if not left:
                    raise KeyboardInterrupt
                left.pop(0)()

        monkeypatch.setattr(incidents, "time", Time)

    return plan


def send(policy, count, **options):
    with closing(Limiter.from_file(policy)) as limiter:
        QuickSite(limiter).statuses(count, **options)


def rows(answer):
    return [(each["caller"], each["allowed"], each["denied"]) for each in answer["callers"]]


def test_it_ranks_what_every_process_was_sent(cli, policy):
    send(policy, 1, user="ann")
    assert cli("top", policy).out.startswith("No requests denied")
    send(policy, 9, user="auth0|5f7c")
    send(policy, 5, peer="2001:db8::7")
    most = [("user:auth0|5f7c", 3, 6), ("ip:2001:db8::/64", 3, 2)]
    assert rows(cli("top", policy, "--json").json) == most
    assert rows(cli("top", policy, "--json", "-n", 1).json) == most[:1]
    assert rows(cli("top", policy, "--json", "--by", "allowed").json) == [*most, ("user:ann", 1, 0)]
    assert cli("top", policy).out.splitlines()[3].split() == ["user:auth0|5f7c", "3", "6"]


def test_an_id_cannot_act_on_the_terminal(cli, policy):
    send(policy, 4, user="[red]\x1b[2J\nann")
    assert r"user:[red]\x1b[2J\nann " in cli("top", policy).out


@pytest.mark.parametrize("option", [("-n", "0"), ("-n", "many"), ("--by", "refused")])
def test_a_bad_option_is_a_usage_error(cli, write_policy, option):
    assert cli("top", write_policy(**POLICY), *option).code == 2


@pytest.mark.parametrize("options", [(), ("--watch",)])
def test_a_store_that_cannot_answer_is_an_error(cli, write_policy, options):
    assert "no app has used" in cli("top", write_policy(**POLICY), *options).err
    with RedisServer() as server:
        policy = write_policy(**POLICY, store=server.url)
        server.call("ACL", "SETUSER", "default", "-zrange")
        without_the_right = cli("top", policy, *options)
        server.stop()
        stopped = cli("top", policy, *options)
    for result in (without_the_right, stopped):
        assert (result.code, result.out) == (1, "")
        assert f"cannot use {server.url}" in result.err


def test_watching_prints_each_update_into_a_pipe(cli, policy, between_updates):
    send(policy, 4, user="ann")
    between_updates(lambda: send(policy, 5, user="ann"))
    result = cli("top", policy, "--watch")
    shown = [line.split() for line in result.out.splitlines() if line.startswith("user:")]
    assert (result.code, shown) == (0, [["user:ann", "3", "1"], ["user:ann", "3", "6"]])


def test_watching_as_json_goes_on_through_an_outage(cli, write_policy, between_updates, tick):
    with RedisServer() as server:
        policy = write_policy(**POLICY, store=server.url)
        send(policy, 4, user="ann")

        def restart():
            server.start()
            send(policy, 5, user="bob")
            server.call("CONFIG", "RESETSTAT")
            eventually(lambda: tick() or server.calls("eval"))  # the watcher's probe

        between_updates(server.stop, restart)
        first, second, last = map(
            json.loads, cli("top", policy, "--watch", "--json").out.splitlines()
        )
    assert (first["ok"], rows(first)) == (True, [("user:ann", 3, 1)])
    assert (second["ok"], rows(second)) == (False, [])
    assert second["errors"][0].startswith(f"cannot use {server.url}")
    assert (last["ok"], last["errors"], rows(last)) == (True, [], [("user:bob", 3, 2)])


def test_watching_in_a_terminal_redraws_one_table(write_policy, tmp_path):
    policy = write_policy(**POLICY, store=f"file://{tmp_path}/store")
    send(policy, 4, user="ann")
    screen, terminal = pty.openpty()
    watcher = subprocess.Popen(
        [sys.executable, "-m", "asgi_ratelimit.cli", "top", policy, "--watch"],
        stdout=terminal,
        cwd=ROOT,
        env={"TERM": "xterm"},
        # A shell's background job, which the tests may be, starts with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def read_until(text):
        drawn = b""
        while text not in drawn:
            assert select.select([screen], [], [], 30)[0], drawn
            drawn += os.read(screen, 4096)
        return drawn

    try:
        read_until(b"user:ann")
        send(policy, 9, user="bob")
        assert b"\x1b[1A\x1b[2K" in read_until(b"user:bob")  # up a line, and erase it
        watcher.send_signal(signal.SIGINT)
        read_until(b"\x1b[?25h")  # the cursor is shown again
        assert watcher.wait(30) == 0
    finally:
        watcher.kill()
        os.close(screen)
        os.close(terminal)
