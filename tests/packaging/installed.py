"""Run by scripts/check-install in an environment that has this package and none of its extras."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import asgi_ratelimit
from asgi_ratelimit import Limiter, RateLimitMiddleware, cost

HOST = "127.0.0.1"
SOURCE = Path(__file__).resolve().parents[2] / "asgi_ratelimit"
# Under `deny`, a store that does not work is a 503 and cannot pass for one that does.
POLICY = """
store_timeout = "5s"
on_store_error = "deny"

[plans]
anonymous = "6/hour"
"""


def check_files():
    installed = Path(asgi_ratelimit.__file__).parent
    assert installed.is_relative_to(sys.prefix), installed
    scripts = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.lua")]
    assert scripts
    for name in ("py.typed", *scripts):
        assert (installed / name).is_file(), f"{name} is missing"
    print(f"py.typed and {len(scripts)} Lua files are inside")


def check_extras(folder):
    (folder / "policy.yaml").write_text("plans: {p: 1/s}")
    modules = ("django", "fastapi", "httpx", "httpx2", "opentelemetry", "prometheus")
    programs = {name: f"import asgi_ratelimit.{name}" for name in modules}
    programs["yaml"] = "import asgi_ratelimit as a; a.Limiter.from_file('policy.yaml')"
    commands = {extra: [sys.executable, "-c", program] for extra, program in programs.items()}
    commands["cli"] = [Path(sys.executable).with_name("asgi-ratelimit"), "--help"]
    for extra, command in commands.items():
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode and f"asgi-wsgi-ratelimit[{extra}]" in result.stderr, result
    print("says what to install for", ", ".join(commands))


@cost(2)
async def export(request):
    return PlainTextResponse("ok")


async def get(app, path):
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    await app(scope | {"client": (HOST, 4000)}, receive, send)
    return sent[0]["status"], b"retry-after" in dict(sent[0]["headers"])


async def check_limiting(folder, store):
    (folder / "ratelimit.toml").write_text(POLICY)
    limiter = Limiter.from_file(folder / "ratelimit.toml", store=store)
    app = Starlette(routes=[Route("/export", export)])
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    answers = [await get(app, "/export") for _ in range(4)]
    await limiter.aclose()
    assert answers == [(200, False)] * 3 + [(429, True)], (store, answers)
    print(f"200, 200, 200, 429 on {store}")


@contextlib.contextmanager
def redis_server(folder):
    """The one in tests/support needs packages that must not be installed here."""
    program = os.environ.get("REDIS_SERVER") or shutil.which("redis-server") or "valkey-server"
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--bind", HOST, "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 30
            while not listens(port):
                assert server.poll() is None and time.monotonic() < deadline, "Redis did not start"
                time.sleep(0.02)
            yield f"redis://{HOST}:{port}"
        finally:
            server.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def main():
    with tempfile.TemporaryDirectory() as name, redis_server(name) as redis_url:
        folder = Path(name)
        check_files()
        check_extras(folder)
        for store in ("memory://", (folder / "store").as_uri(), redis_url):
            asyncio.run(check_limiting(folder, store))


if __name__ == "__main__":
    main()
