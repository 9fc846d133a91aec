"""The Celery recipe, on a real worker with a real broker."""

import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path

import celery
import pytest

import asgi_ratelimit.httpx
import asgi_ratelimit.httpx2
from asgi_ratelimit import Caller, ConfigError, RateLimitExceeded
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
        time.sleep(0.02)  # between looks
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
        read("docs/recipes.md", "Celery", since="Celery")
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


@pytest.fixture
def through_results(tmp_path):
    """Raises an error in a task, and gives what its sender reads from the result backend."""

    def send(error, serializer="json"):
        app = celery.Celery(broker="memory://", backend=tmp_path.as_uri(), set_as_current=False)
        app.conf.update(
            result_serializer=serializer, accept_content=[serializer], task_store_eager_result=True
        )

        @app.task(shared=False)
        def fail():
            raise error

        with pytest.raises(type(error)) as raised:
            app.AsyncResult(fail.apply().id).get(timeout=5)
        assert type(raised.value) is type(error) and raised.value is not error
        return raised.value

    return send


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("cost", [1, 2])  # 2 can never fit
@pytest.mark.parametrize(
    "kind",
    [
        RateLimitExceeded,
        asgi_ratelimit.httpx.OutboundLimitExceeded,
        asgi_ratelimit.httpx2.OutboundLimitExceeded,
    ],
)
def test_a_refusal_comes_back_as_itself(make, through_results, kind, cost, serializer):
    limiter, caller = make(["1/hour", "5/month"]), Caller("ann", attrs={"tags": {"not JSON"}})
    limiter.check("default", caller)
    error = kind(decision := limiter.check("default", caller, cost))
    copy = through_results(error, serializer)
    assert (str(copy), repr(copy)) == (str(error), repr(error))
    assert str(copy).startswith(("Rate limit 'default' (1/hour) exceeded", "A cost of 2"))
    assert copy.decision.limits == decision.limits
    without_caller = dataclasses.replace(decision, caller=None)
    assert copy.decision == (without_caller if serializer == "json" else decision)


def test_a_tasks_refusal_becomes_the_requests_429(site, make, through_results):
    limiter = make({"plans": {"p": "9/hour"}, "limits": {"exports": "1/hour"}})
    limiter.check("exports", "ann")
    copy = through_results(RateLimitExceeded(limiter.check("exports", "ann")))

    def wait_for_the_task():
        raise copy

    answer = site(limiter).route("/x", handler=wait_for_the_task).get("/x")
    assert (answer.status, answer.headers["retry-after"]) == (429, "3600")
