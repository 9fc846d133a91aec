"""What a child may find of its parent: connections, open files, held locks and greenlets."""

import os
import subprocess
import sys

import pytest

from tests.support.redis_servers import RedisServer

PRELUDE = """
import ctypes, faulthandler, os, signal, sys, threading, time, traceback
from asgi_ratelimit import Limiter

def build(plan="1000/day", **settings):
    policy = {"plans": {"p": plan}, "store_timeout": "5s", "on_store_error": "deny", **settings}
    return Limiter(policy, store=sys.argv[1])

fork_in_c = ctypes.PyDLL(None).fork  # which runs none of Python's hooks

def in_child(work, fork=None):
    if child := (fork or os.fork)():
        return child
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(20)
        work()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)

def let_threads_rest():  # Python itself cannot survive a fork in C while another thread runs
    def others():
        return [x for id, x in sys._current_frames().items() if id != threading.get_ident()]

    while any(frame.f_code.co_name != "wait" for frame in others()):
        time.sleep(0.001)  # between looks

def finish(*children):
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)

def spend(limiter, count):
    assert all(limiter.check("p", "ann") for _ in range(count))

def together(count, work):
    done = []
    threads = [threading.Thread(target=lambda: done.append(work())) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == count
"""


@pytest.fixture
def run(tmp_path):
    def run(program, url, first=""):
        (script := tmp_path / "program.py").write_text(first + PRELUDE + program)
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, script, url], capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_children_of_a_fork_in_c_share_the_limit_and_nothing_else(run, store_url):
    program = """
from asgi_ratelimit.runtime.threads import ticked_by_hand

def work():
    together(4, lambda: spend(limiter, 25))
    limiter.close()

with ticked_by_hand():
    limiter = build()
    spend(limiter, 1)
    let_threads_rest()
    children = [in_child(work, fork_in_c) for _ in range(3)]
    spend(limiter, 100)
    finish(*children)
print(limiter.peek("p", "ann").remaining, limiter.stats("p")[0].allowed)
"""
    assert run(program, store_url) == ["599", "401"]


def test_a_child_that_only_exits_leaves_the_totals_to_its_parent(run, tmp_path):
    program = """
from asgi_ratelimit.runtime.threads import ticked_by_hand

with ticked_by_hand():
    limiter = build()
    spend(limiter, 3)
    let_threads_rest()
    if not (child := fork_in_c()):
        sys.exit()
    finish(child)
print(limiter.stats("p")[0].allowed)
"""
    assert run(program, f"file://{tmp_path}") == ["3"]


@pytest.mark.parametrize("url", ["file://{}", "sqlite:///{}/limits.db"])
def test_a_fork_in_c_during_a_transaction_harms_neither_process(run, url, tmp_path):
    program = """
inside, may_end = threading.Event(), threading.Event()

def clock():  # a store reads it inside its transaction
    callers = {frame.name for frame in traceback.extract_stack()}
    if threading.current_thread().name == "stalled" and "transact" in callers:
        inside.set()
        may_end.wait()
    return 1e9

def work():
    assert limiter.check("p", "bob").degraded

limiter = Limiter({"plans": {"p": "9/day"}}, store=sys.argv[1], clock=clock)
stalled = threading.Thread(target=spend, args=(limiter, 1), name="stalled")
stalled.start()
inside.wait()
finish(in_child(work, fork_in_c))
may_end.set()
stalled.join()
print(limiter.check("p", "ann").remaining)
"""
    assert run(program, url.format(tmp_path)) == ["7"]


@pytest.mark.parametrize("store_url", ["file", "sqlite", "redis"], indirect=True)
def test_a_fork_while_other_threads_are_in_hold(run, store_url):
    program = """
limiter = build(["1000000/s", {"concurrent": 1000}])
stopping = threading.Event()

def hold():
    with limiter.hold("p", "ann") as held:
        assert held.decision.limits
        held.set_cost(2)

def keep_holding():
    while not stopping.is_set():
        hold()

sys.setswitchinterval(1e-5)  # so that a fork finds the threads anywhere
threading.Thread(target=together, args=(4, keep_holding)).start()
try:
    for _ in range(10):
        finish(in_child(hold))
finally:
    stopping.set()
"""
    run(program, store_url)


def test_a_fork_while_another_thread_reads_a_decision(run):
    program = """
inside = threading.Event()

def stall(frame, event, argument):
    if frame.f_code.co_name == "limits":
        inside.set()
        threading.Event().wait()

def read(decision):
    sys.settrace(stall)
    decision.limits

limiter = build()
threading.Thread(target=read, args=[limiter.check("p", "ann")], daemon=True).start()
inside.wait()
finish(in_child(lambda: limiter.check("p", "ann").limits))
"""
    run(program, "memory://")


def test_a_fork_while_another_thread_reads_the_app(run):
    program = """
import flask
from asgi_ratelimit import WSGIRateLimitMiddleware

inside, may_end = threading.Event(), threading.Event()

class App(flask.Flask):
    def __getattribute__(self, name):
        if name == "url_map" and threading.current_thread().name == "stalled":
            inside.set()
            may_end.wait()
        return super().__getattribute__(name)

app = App("app")
app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter=build())

def get():
    assert app.test_client().get("/").headers["x-ratelimit-limit"] == "1000"

threading.Thread(target=get, name="stalled", daemon=True).start()
inside.wait()
finish(in_child(get))
"""
    run(program, "memory://")


GREENLETS = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.parametrize("patch", GREENLETS.values(), ids=GREENLETS)
def test_a_worker_turns_to_greenlets_after_its_parent_has_used_tls(run, patch):
    program = f"""
def work():
    {patch}
    together(4, lambda: spend(limiter, 5))

limiter = build()
spend(limiter, 1)
finish(in_child(work))
print(limiter.peek("p", "ann").remaining)
"""
    with RedisServer(tls=True) as server:
        assert run(program, f"rediss://{server.address}?ssl_ca_certs={server.ca_file}") == ["979"]


@pytest.mark.parametrize("store_url", ["redis", "postgres"], indirect=True)
def test_the_parents_greenlets_do_not_go_on_in_the_child(run, store_url):
    program = """
def work():
    spend(limiter, 1)
    while limiter.stats("p")[0].allowed < 4:  # until the parent has sent its totals
        time.sleep(0.05)  # between looks
    time.sleep(0.2)  # a turn for any of the parent's greenlets

limiter = build()
spend(limiter, 3)
finish(in_child(work))
print(limiter.stats("p")[0].allowed)
"""
    assert run(program, store_url, first=GREENLETS["gevent"]) == ["4"]


def test_a_round_of_background_work_ends_before_greenlets_are_forked(run):
    program = """
from asgi_ratelimit.runtime.log import Log
from asgi_ratelimit.runtime.threads import PeriodicTask

class Work:
    def round(self):
        inside.set()
        time.sleep(0.05)  # a slow round
        os.write(1, b"parent " if os.getpid() == parent else b"child ")

inside, parent, work = threading.Event(), os.getpid(), Work()
PeriodicTask("work", 0.01, work.round, Log()).start()
inside.wait()
finish(in_child(lambda: time.sleep(0.2)))  # a turn for any of the parent's greenlets
"""
    assert set(run(program, "memory://", first=GREENLETS["gevent"])) == {"parent"}
