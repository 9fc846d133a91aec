"""Real servers with several workers, since which processes share a store is decided by them."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from prometheus_client import CollectorRegistry, multiprocess
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually
from tests.support.web_servers import ASGI_SERVERS, WSGI_SERVERS, serve

HUNDRED = {"rate": "100/hour", "algorithm": "sliding_window"}


@pytest.fixture
def start(tmp_path):
    def start(server, plan=HUNDRED, *, workers=4, env=(), **settings):
        policy = json.dumps({"plans": {"p": plan}, "store_timeout": "5s", **settings})
        app = "tests.servers.apps:" + ("wsgi" if server in WSGI_SERVERS else "asgi")
        environment = {"POLICY": policy, "TMPDIR": str(tmp_path), **dict(env)}
        return serve(server, app, workers=workers, env=environment)

    return start


def flood(server, count, path="/", headers=None):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda _: server.get(path, headers), range(count)))


def passed(answers):
    assert {answer.status for answer in answers} <= {200, 429}
    return sum(answer.status == 200 for answer in answers)


@pytest.mark.parametrize("kind", [*ASGI_SERVERS, *WSGI_SERVERS])
def test_four_workers_and_no_store_admit_exactly_the_limit(start, kind):
    customers = {f"c{n}": {"api_keys": [f"k{n}"]} for n in range(2)}
    with start(kind, "100/day", customers=customers) as server:
        answers = flood(server, 600)
        assert passed(answers) == 100
        assert len({answer.body for answer in answers if answer.status == 200}) > 1
        twins = Counter(answer.body for answer in flood(server, 40, "/twins"))
        assert [sum(n for body, n in twins.items() if body.split()[i] == b"1") for i in (0, 1)] == [
            5,
            5,
        ]
        if kind == "hypercorn":  # it shuts down when it loses a worker
            return

        def one(n):
            if n == 50:
                os.kill(int(next(a.body for a in answers if a.status == 200)), signal.SIGKILL)
            try:
                return server.get("/", {"X-API-Key": "k0"}).status
            except OSError:
                return "lost"

        with ThreadPoolExecutor(16) as pool:
            statuses = Counter(pool.map(one, range(400)))
        # A request that died with the worker may have been charged.
        assert 100 - statuses["lost"] <= statuses[200] <= 100
        assert set(statuses) <= {200, 429, "lost"}
        assert passed(flood(server, 100)) == 0


@pytest.mark.parametrize("kind", ["uvicorn", "gunicorn"])
def test_servers_of_one_app_share_a_limit_and_a_restart_does_not_refill_it(start, kind):
    with start(kind, workers=1) as one, start(kind, workers=1) as other:
        assert (passed(flood(one, 60)), passed(flood(other, 60))) == (60, 40)
    with start(kind, workers=1) as restarted:
        assert restarted.get("/").status == 429


def test_two_servers_on_one_redis_admit_the_limit_and_an_outage_adds_nothing(start):
    customers = {"c": {"api_keys": ["k"]}}
    with (
        RedisServer() as redis,
        start("uvicorn", store=redis.url, workers=3, customers=customers) as one,
        start("gunicorn", store=redis.url, workers=3, customers=customers) as other,
    ):
        with ThreadPoolExecutor() as pool:
            assert sum(pool.map(lambda server: passed(flood(server, 300)), (one, other))) == 100
        assert passed(flood(one, 60, headers={"X-API-Key": "k"})) == 60
        redis.stop()
        assert passed(flood(one, 100)) == passed(flood(other, 100)) == 0
        assert passed(flood(one, 200, headers={"X-API-Key": "k"})) == 40


def test_forged_headers_and_websockets_on_uvicorn(start):
    with start("uvicorn", "3/hour", workers=1) as server:
        url = f"ws://127.0.0.1:{server.port}/feed"
        with connect(url, proxy=None) as socket:
            assert socket.response.headers["x-ratelimit-remaining"] == "2"
        forged = [server.get("/", {"X-Forwarded-For": f"203.0.113.{n}"}) for n in range(3)]
        assert [answer.status for answer in forged] == [200, 200, 429]
        with pytest.raises(InvalidStatus) as refused:
            connect(url, proxy=None)
        assert refused.value.response.status_code == 429


def test_a_killed_workers_slot_returns_by_lease(start):
    with start("gunicorn", {"concurrent": 1}, workers=2) as server, ThreadPoolExecutor() as pool:
        held = pool.submit(server.get, "/hold")
        holder = eventually(lambda: re.search(r"holding in (\d+)", server.output()))
        os.kill(int(holder[1]), signal.SIGKILL)
        with suppress(OSError):
            held.result()
        assert server.get("/").status == 429
        eventually(lambda: server.get("/").status == 200, seconds=60)


def test_every_worker_follows_the_file(start, tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('reload = true\nplans.p = "9000/day"')

    def capacities():
        return {answer.headers["x-ratelimit-limit"] for answer in flood(server, 60)}

    with start("gunicorn-preload", env={"POLICY": str(path)}) as server:
        assert capacities() == {"9000"}
        path.write_text('reload = true\nplans.p = "9001/day"')
        eventually(lambda: capacities() == capacities() == {"9001"})


def test_prometheus_adds_up_the_workers(start, tmp_path):
    with start("gunicorn", env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) as server:
        flood(server, 150)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(tmp_path))
    labels = [{"plan": "p", "limit": "p", "outcome": each} for each in ("allowed", "refused")]
    assert [registry.get_sample_value("ratelimit_decisions_total", x) for x in labels] == [100, 50]


def test_a_bad_mark_stops_uvicorn_from_starting():
    environment = os.environ | {"POLICY": '{"plans": {"p": "1/s"}}', "BAD_MARK": "1"}
    command = [sys.executable, "-m", "uvicorn", "tests.servers.apps:asgi", "--port", "0"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode and "unknown named limit 'nope'" in result.stderr


@pytest.mark.parametrize("on_redis", [False, True])
def test_the_demo(request, tmp_path, on_redis):
    store = request.getfixturevalue("shared_redis").url if on_redis else ""
    environment = os.environ | {"RATELIMIT_STORE": store, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "examples.fastapi_app.demo"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, "held: 100 passed" in result.stdout) == (0, True), result
