"""What must work, or say what is wrong, where a package or a part of POSIX is missing."""

import subprocess
import sys

import pytest

NO_POSIX = """
import os, socket, sys
for module in ("fcntl", "grp", "lmdb", "pwd", "resource", "termios"):
    sys.modules[module] = None
# The standard library decides by platform whether to use these, so it goes first.
import asyncio, concurrent.futures.thread, logging, random, tempfile, uuid
for name in (
    "O_NOFOLLOW fork getegid geteuid getgid getuid killpg posix_fallocate register_at_fork "
    "sched_yield uname"
).split():
    vars(os).pop(name, None)
"""

# Only a program in a file has an app, whose processes would share the default store.
AS_A_WORKER = """
__file__ = "main.py"
"""

FOUR_REQUESTS = """
import asyncio, logging, sys
from wsgiref.util import setup_testing_defaults
from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware
from tests.support.asgi_calls import Call, ok

logging.basicConfig(format="%(message)s")
policy = {"plans": {"p": "2/hour"}, "store_timeout": "5s", "on_store_error": "deny"}
limiter = Limiter(policy, store=sys.argv[1], prefix="imports")

async def asgi():
    print(await Call(RateLimitMiddleware(ok, limiter=limiter)))

def wsgi_app(environ, start_response):
    start_response("200 OK", [])
    return []

def wsgi():
    setup_testing_defaults(environ := {"REMOTE_ADDR": "198.51.100.7"})
    app = WSGIRateLimitMiddleware(wsgi_app, limiter=limiter)
    list(app(environ, lambda status, *_: print(status[:3])))

for _ in range(2):
    asyncio.run(asgi())
    wsgi()
limiter.close()
"""
LIMITED = ["200", "200", "429", "429"]


@pytest.fixture
def python(pytestconfig):
    def run(program, *arguments):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)

    return run


def without(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"


def test_importing_the_package_loads_nothing_heavy(python):
    result = python("import sys, asgi_ratelimit; print(*sys.modules)")
    loaded = {name.partition(".")[0] for name in result.stdout.split()}
    assert "asgi_ratelimit" in loaded
    assert not loaded & {"hiredis", "lmdb", "pydantic", "pydantic_core", "redis"}
    assert not loaded & {"psycopg", "sqlite3"}


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("django", "django"),
        ("fastapi", "fastapi"),
        ("httpx", "httpx"),
        ("httpx2", "httpx2"),
        ("opentelemetry", "opentelemetry"),
        ("prometheus", "prometheus_client"),
    ],
)
def test_an_integration_names_its_extra(python, extra, package):
    result = python(without(package) + f"import asgi_ratelimit.{extra}")
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: {package}")
    assert f"'asgi-wsgi-ratelimit[{extra}]'" in last_line


def test_a_yaml_policy_names_its_extra(python, tmp_path):
    (path := tmp_path / "policy.yaml").write_text("plans: {p: 1/s}")
    program = "from asgi_ratelimit import Limiter; Limiter.from_file(sys.argv[1])"
    error = python(without("yaml") + program, path).stderr.partition("ConfigError: ")[2]
    assert "'asgi-wsgi-ratelimit[yaml]'" in error


def test_a_postgres_url_names_its_extra(python):
    program = "from asgi_ratelimit import Limiter; Limiter('1/s', store='postgresql:///app')"
    error = python(without("psycopg") + program).stderr.partition("ConfigError: ")[2]
    assert "'asgi-wsgi-ratelimit[postgres]'" in error


def test_sqlite_needs_no_posix(python, tmp_path):
    result = python(NO_POSIX + FOUR_REQUESTS, f"sqlite:///{tmp_path}/limits.db")
    assert (result.stdout.split(), result.stderr) == (LIMITED, "")


def test_memory_needs_no_posix_no_redis_and_no_extra(python):
    extras = ("django", "fastapi", "flask", "httpx", "rich", "typer", "yaml")
    result = python(NO_POSIX + without("hiredis", "redis", *extras) + FOUR_REQUESTS, "memory://")
    assert (result.stdout.split(), result.stderr) == (LIMITED, "")


def test_redis_needs_no_posix(python, shared_redis):
    result = python(NO_POSIX + FOUR_REQUESTS, shared_redis.url)
    assert (result.stdout.split(), result.stderr) == (LIMITED, "")


def test_workers_that_cannot_share_say_so_once_and_use_memory(python):
    result = python(NO_POSIX + AS_A_WORKER + FOUR_REQUESTS, "")
    assert result.stdout.split() == LIMITED
    [warning] = result.stderr.splitlines()
    assert "cannot share" in warning and "redis://" in warning


def test_a_file_store_without_posix_is_a_config_error(python, tmp_path):
    result = python(NO_POSIX + FOUR_REQUESTS, tmp_path.as_uri())
    assert "ConfigError: store: 'file://' needs a POSIX system" in result.stderr
