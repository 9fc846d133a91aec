"""Servers that import the app and then fork: in C, or into workers that turn to greenlets."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from asgi_ratelimit import Limiter
from tests.support.waiting import eventually
from tests.support.web_servers import HOST, serve


def start(kind, url, tmp_path, workers=2):
    environment = {"STORE": url, "TMPDIR": tmp_path}
    return serve(kind, "tests.servers.preloaded:wsgi", workers=workers, env=environment)


def statuses(server, count):
    """The workers are stopped meanwhile, so that the requests reach them together."""
    workers = server.worker_pids()
    with ExitStack() as stack:
        clients = [HTTPConnection(HOST, server.port, timeout=30) for _ in range(count)]
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        for client in clients:
            stack.enter_context(closing(client)).request("GET", "/")
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
        return Counter(client.getresponse().status for client in clients)


def totals(url):
    with closing(Limiter({"plans": {"p": "40/day"}, "store_timeout": "5s"}, store=url)) as limiter:
        [stats] = limiter.stats("p")
    return stats.allowed, stats.denied


# Only a lone gevent worker accepts several connections at once.
@pytest.mark.parametrize(
    ("kind", "workers"), [("uwsgi-preload", 2), ("gunicorn-gevent-preload", 1)]
)
def test_workers_hold_one_limit_on_a_store_that_their_master_has_used(
    kind, workers, store_url, tmp_path
):
    with start(kind, store_url, tmp_path, workers) as server:
        assert statuses(server, 60) == {200: 40, 429: 20}
        eventually(lambda: totals(store_url) == (40, 20))
    assert "Traceback" not in server.output()


def test_uwsgis_master_has_no_thread_that_could_hold_the_gil_in_a_fork(tmp_path):
    with start("uwsgi-preload", f"sqlite:///{tmp_path}/limits.db", tmp_path) as server:
        assert "ratelimit-" not in server.output()


def test_without_a_master_the_process_that_loaded_the_app_starts_its_threads_later(tmp_path):
    url = f"sqlite:///{tmp_path}/limits.db"
    with start("uwsgi-alone", url, tmp_path, workers=1) as server:
        assert server.get("/").status == 200
        eventually(lambda: totals(url) == (1, 0))


PATCHED_FIRST = """
from gevent import monkey; monkey.patch_all()
import os, sys, time
from asgi_ratelimit import Limiter

limiter = Limiter("10/day", store=sys.argv[1])
limiter.check("default", "ann")
if child := os.fork():
    os.waitpid(child, 0)
else:
    time.sleep(1.2)  # the parent's greenlets wake meanwhile, and find that they are in a child
    print(limiter.check("default", "ann").remaining)
"""


def test_gevent_prints_no_traceback_after_a_fork_or_at_exit(tmp_path):
    command = [sys.executable, "-c", PATCHED_FIRST, tmp_path.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("8\n", "")
