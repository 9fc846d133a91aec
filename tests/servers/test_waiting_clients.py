"""Clients that disconnect from a real server while they are held for `max_wait`."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest

from asgi_ratelimit import Caller, Limiter
from tests.support.waiting import eventually
from tests.support.web_servers import HOST, serve


@pytest.mark.parametrize(
    ("kind", "app", "args"),
    [
        ("uvicorn", "asgi", []),
        ("hypercorn", "asgi", ["--worker-class", "trio"]),
        ("gunicorn", "wsgi", ["--threads", "8"]),
    ],
)
def test_those_who_left_give_their_turns_back(kind, app, args, tmp_path):
    if app == "wsgi" and sys.platform != "linux":
        pytest.skip("needs POLLRDHUP")
    plans = {"p": {"rate": "1/hour", "max_wait": "1d"}}
    policy = {"plans": plans, "store": f"file://{tmp_path}/store", "max_waiters": 5}
    limiter, env = Limiter(policy), {"POLICY": json.dumps(policy), "TMPDIR": tmp_path}

    def hours_to_wait():
        return round(limiter.peek("p", Caller.from_ip(HOST)).retry_after / 3600)

    with serve(kind, f"tests.servers.apps:{app}", workers=1, env=env, args=args) as server:
        assert server.get("/").status == 200
        with ExitStack() as clients:
            for _ in range(5):
                client = clients.enter_context(socket.create_connection((HOST, server.port)))
                client.sendall(b"GET /hold HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi")
            eventually(lambda: hours_to_wait() == 6)
        eventually(lambda: hours_to_wait() == 1)
    limiter.close()
    assert "holding" not in server.output()
    assert "Traceback" not in server.output()
