"""Runs the commands in docs/cli.md and transcripts.md, and compares what they print."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pages import Page

ROOT = Path(__file__).parents[2]
SHOWN_REDIS = "redis://127.0.0.1:6379"
PAGES = [ROOT / "docs/cli.md", ROOT / "tests/cli/transcripts.md"]
BLOCKS = re.findall(r"```console\n(.*?)```", "".join(x.read_text() for x in PAGES), re.DOTALL)
# What differs from run to run: a server's version, the script's digest, the time left, the
# day on which a period ends, and the days of a history.
VARYING = re.compile(
    r"(Redis|Valkey) [\d.]+|EVALSHA \w+|(in [\d.]+ (d|h|min|s)( \d+ (h|min|s))?\b *)+|request +Full"
    r"|[\d-]+T00:00:00Z|Ends +Reason|\d{4}-\d\d-\d\d(?=  )"
)
A_BUSY_MONTH = """
from asgi_ratelimit import Limiter
import os

quota = {"plans": {"free": "1000/month"}, "store": os.environ["RATELIMIT_STORE"], "prefix": "notes"}
Limiter(quota).check("free", "hobbyist", 870)
"""
WRONG_LOGINS = """
from starlette.testclient import TestClient
from examples.fastapi_app import main
from tests.support.asgi_calls import seen_from

main.accounts.password_is_right = lambda email, password: False  # hashing them would be slow
with TestClient(seen_from("203.0.113.66", main.app)) as client:
    for n in range(23):
        client.post("/login", json={"email": f"{n}@example.com", "password": "guess"})
"""
THREE_DAYS_OF_CHAT = """
from asgi_ratelimit import Limiter
from examples.fastapi_app import accounts
from datetime import UTC, datetime
import time

accounts.create()
accounts.set_since("agency", datetime.fromtimestamp(time.time() - 5 * 86400, UTC))
for days_ago, micros in ((2, 900), (1, 2400), (0, 600)):
    policy, moment = "examples/fastapi_app/ratelimit.toml", time.time() - days_ago * 86400
    limiter = Limiter.from_file(policy, account=accounts.find_by_id, clock=lambda: moment)
    limiter.check("metered", "agency", micros=micros)
    limiter.close()
"""
TRAFFIC = {
    " peek ": WRONG_LOGINS,
    " top ": WRONG_LOGINS,
    "ratelimit bans ": WRONG_LOGINS,
    " grant ": A_BUSY_MONTH,
    " invalidate ": A_BUSY_MONTH,
    " history ": THREE_DAYS_OF_CHAT,
}


def commands_in(block):
    return [tuple(part.split("\n", 1)) for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]


def outputs_of(block, folder, redis_url):
    (folder / "examples").symlink_to(ROOT / "examples")
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HOME": os.environ.get("HOME", str(folder)),
        "NOTES_DATABASE": str(folder / "accounts.sqlite3"),
    }
    options = {"cwd": folder, "env": environment, "text": True, "capture_output": True}
    for command, traffic in TRAFFIC.items():
        if command in block:
            environment["RATELIMIT_STORE"] = f"file://{folder}/store"
            subprocess.run([sys.executable, "-c", traffic], check=True, **options)
    for command, _ in commands_in(block):
        done = subprocess.run(
            command.replace(SHOWN_REDIS, redis_url), shell=True, check=True, **options
        )
        assert "Traceback" not in done.stderr
        yield done.stdout.replace(redis_url, SHOWN_REDIS).replace(str(ROOT), "/srv/notes")


@pytest.mark.parametrize("block", BLOCKS, ids=lambda x: re.search(r"ratelimit (\S+)", x)[1])
def test_the_page_shows_real_output(block, tmp_path, request):
    redis_url = request.getfixturevalue("cli_redis").url if SHOWN_REDIS in block else SHOWN_REDIS
    real = [VARYING.sub("", text).strip() for text in outputs_of(block, tmp_path, redis_url)]
    assert real == [VARYING.sub("", shown).strip() for _, shown in commands_in(block)]


def test_the_page_shows_every_command(cli):
    listed = set(re.findall(r"^\W ([a-z-]+)  ", cli("--help").out, re.MULTILINE)) - {"--help"}
    shown = set(re.findall(r"asgi-ratelimit ([a-z-]+)", "".join(BLOCKS)))
    table = Page("docs/cli.md").table_under("The `asgi-ratelimit` command")
    in_the_table = set(re.findall("`(.*?)`", "".join(names for names, _ in table)))
    assert shown == in_the_table == listed - {"--version"}
