"""With no `store`, all the processes of one app share a file."""

import os
import subprocess
import sys
import time

import pytest

POLICY = '[plans]\ndefault = "5/hour"\n'
FROM_FILE = """
import sys
from asgi_ratelimit import Limiter
limiter = Limiter.from_file(sys.argv[1])
"""
SPEND = 'print(sum(bool(limiter.check("default", "ann")) for _ in range(3)))\n'
REQUEST = """
from werkzeug.test import Client
from werkzeug.wrappers import Response
from asgi_ratelimit import WSGIRateLimitMiddleware
client = Client(WSGIRateLimitMiddleware(Response("ok"), limiter))
print(client.get("/", environ_overrides={"REMOTE_ADDR": "203.0.113.7"}).status_code)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)

    def run(program, *arguments, name="main.py", module=None):
        (tmp_path / name).write_text(program)
        command = [sys.executable, *(["-m", module] if module else []), name, *arguments]
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def test_programs_that_read_one_policy_file_share_it(run, tmp_path):
    spellings = {"a.py": "policy.toml", "b.py": "./policy.toml", "c.py": tmp_path / "policy.toml"}
    assert [run(FROM_FILE + SPEND, x, name=name) for name, x in spellings.items()] == [*"320"]


def test_another_policy_file_is_another_app(run, tmp_path):
    (tmp_path / "other.toml").write_text(POLICY)
    assert [run(FROM_FILE + SPEND, x) for x in ("policy.toml", "other.toml")] == ["3", "3"]


def test_a_policy_in_code_outlives_a_restart_and_an_edit_above_it(run):
    program = f'from asgi_ratelimit import Limiter\nlimiter = Limiter("5/hour")\n{SPEND}'
    assert [run(program), run("\n\n" + program), run(program, name="other.py")] == [*"323"]


def test_a_scripts_ban_reaches_the_app(run):
    assert run(FROM_FILE + REQUEST, "policy.toml") == "200"
    run(FROM_FILE + 'limiter.ban("203.0.113.7")', "policy.toml", name="admin.py")
    assert run(FROM_FILE + REQUEST, "policy.toml") == "403"


def test_each_run_of_a_test_suite_starts_afresh(run):
    suite = """
import unittest
from asgi_ratelimit import Limiter
limiter = Limiter.from_file("policy.toml")
class Test(unittest.TestCase):
    def test_it(self):
        assert limiter.check("default", "ann", 5)
"""
    for runner in ("unittest", "unittest", "pytest", "pytest"):
        run(suite, name="test_app.py", module=runner)
    assert run(FROM_FILE + SPEND, "policy.toml") == "3"


def test_a_folder_that_nobody_has_used_for_a_week_is_deleted(run, tmp_path):
    (tmp_path / "other.toml").write_text(POLICY)
    run(FROM_FILE + SPEND, "policy.toml")
    [old] = tmp_path.glob("asgi-ratelimit-*/*")
    for path in (old, *old.rglob("*")):
        os.utime(path, (time.time() - 8 * 86_400,) * 2)
    run(FROM_FILE + SPEND, "other.toml")
    assert not old.exists()
