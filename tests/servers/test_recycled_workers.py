"""Workers that start while their server runs, and so meet what the others have left."""

import json
import os
import signal

import pytest

from tests.support.waiting import eventually
from tests.support.web_servers import WSGI_SERVERS, serve


@pytest.fixture
def start(tmp_path):
    def start(kind, policy, *args, **env):
        app = "tests.servers.apps:" + ("wsgi" if kind in WSGI_SERVERS else "asgi")
        env |= {"POLICY": policy, "TMPDIR": tmp_path}
        return serve(kind, app, workers=1, env=env, args=args)

    return start


def text(count, limits='limits.search = "9000/day"'):
    return f'reload = true\nplans.p = "{count}/day"\n{limits}'


def after_recycling(server):
    [worker] = server.worker_pids()
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: worker not in server.worker_pids())
    return server.get("/")


@pytest.mark.parametrize("kind", ["gunicorn-preload", "gunicorn-uvicorn"])
def test_a_new_worker_gets_the_last_good_policy(start, tmp_path, kind):
    (path := tmp_path / "policy.toml").write_text(text(1000))
    with start(kind, path, MARK="search") as server:
        assert server.get("/").headers["x-ratelimit-limit"] == "1000"
        path.write_text(text(2000))
        eventually(lambda: server.get("/").headers["x-ratelimit-limit"] == "2000")
        for mistake in (text("3 thousand"), text(3000, limits=""), None):
            path.unlink() if mistake is None else path.write_text(mistake)
            answer = after_recycling(server)
            assert (answer.status, answer.headers["x-ratelimit-limit"]) == (200, "2000")
        assert "the last good one stays in force" in server.output()
        path.write_text(text(4000))
        eventually(lambda: server.get("/").headers["x-ratelimit-limit"] == "4000")
    path.write_text(text("3 thousand"))
    with pytest.raises(RuntimeError, match="thousand"), start(kind, path):
        pass


def test_tenants_stay_apart_in_whatever_order_they_are_built(start):
    policy = json.dumps({"plans": {"p": "1/day"}})
    with start("gunicorn-preload", policy, "--max-requests", "1") as server:
        answers = [server.get("/tenants").body.decode() for _ in range(8)]
    assert answers == [f"{9000 - n} {9000 - 10 * n} {9000 - 100 * n}" for n in range(1, 9)]
