"""The Celery recipe, on a real worker with a real broker."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import celery
import pytest

from asgi_ratelimit import ConfigError
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually

# Ann's exports go on until the file "go" appears.
REPORTS = """
import time
from pathlib import Path

def note(event):
    with open("events", "a") as events:
        print(event, file=events)

def write_export(customer):
    note(f"began {customer}")
    while customer == "ann" and not Path("go").exists():
        time.sleep(0.02)
    note(f"ended {customer}")

def deliver(address):
    note(f"sent {address}")
"""
SEND = """
from tasks import export, send_email
for customer in ["ann"] * 4 + ["bob"]:
    export.delay(customer)
send_email.delay("ann@example.com")
"""


def test_two_exports_at_a_time_and_no_worker_sleeps(read, monkeypatch, pytestconfig):
    with RedisServer() as server:
        monkeypatch.setenv("REDIS_URL", server.url)
        monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
        read("docs/recipes/celery.md")
        Path("reports.py").write_text(REPORTS)
        Path("events").touch()
        events = lambda: Path("events").read_text().splitlines()  # noqa: E731
        options = ["--concurrency=3", "--without-mingle", "--without-gossip", "--loglevel=info"]
        command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", *options]
        worker = subprocess.Popen([*command, "--logfile=log"], start_new_session=True)
        try:
            subprocess.run([sys.executable, "-c", SEND], check=True)
            # Two of the three processes are Ann's, so Bob is served only if the third never sleeps.
            eventually(lambda: {"ended bob", "sent ann@example.com"} <= set(events()), 60)
            eventually(lambda: Path("log").read_text().count("Retry in 1.0s") >= 2)
            assert events().count("began ann") == 2
            Path("go").touch()
            eventually(lambda: events().count("ended ann") == 4)
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


def test_a_throttled_task_keeps_its_name_and_its_arguments(make):
    app, limiter = celery.Celery(broker="memory://", set_as_current=False), make("1/hour")
    throttle = limiter.throttle("default", key=lambda task, customer: customer, timeout=0)

    @app.task(bind=True)
    @throttle
    def export(self, customer):
        return self.name

    assert export.apply(["ann"]).get() == f"{__name__}.export"
    assert export.apply(["ann"]).result.decision.retry_after == 3600
    with pytest.raises(TypeError, match="customer"):
        export.delay()
    with pytest.raises(ConfigError, match="directly above the def"):
        throttle(export)
