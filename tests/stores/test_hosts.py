"""Containers, children that exit, and processes that are short of descriptors or addresses."""

import shutil
import subprocess
import sys

import pytest

from asgi_ratelimit import Limiter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

IN_A_CONTAINER = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
CHECK_ON_REQUEST = """
import sys
from asgi_ratelimit import Limiter
limiter = Limiter({"plans": {"default": "10/day"}, "store_timeout": "5s"}, store=sys.argv[1])
for key in sys.stdin:
    decision = limiter.check("default", key)
    print(decision.allowed, decision.degraded, flush=True)
"""


def output_of(program, *arguments, tmp_path):
    (script := tmp_path / "program.py").write_text(program)
    command = [sys.executable, script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_containers_with_the_same_pid_share_a_folder(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*IN_A_CONTAINER, "true"]).returncode:
        pytest.skip("needs pid namespaces")
    command = [*IN_A_CONTAINER, sys.executable, "-c", CHECK_ON_REQUEST, f"file://{tmp_path}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    answers = []
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        for container in [one, other, one, other, other] * 4:
            print("a", file=container.stdin, flush=True)
            answers.append(container.stdout.readline().strip())
    assert answers == ["True False"] * 10 + ["False False"] * 10


def test_a_small_address_space_holds_several_file_stores(tmp_path):
    program = """
import resource, sys
from asgi_ratelimit import Limiter
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2)
limiters = [Limiter("1/day", store=sys.argv[1], prefix=f"t{n}") for n in range(6)]
print({each.check("default", "a").degraded for each in limiters})
"""
    assert output_of(program, f"file://{tmp_path}/s", tmp_path=tmp_path) == "{False}\n"


def test_the_map_grows_with_the_database(tmp_path):
    url = f"file://{tmp_path}"
    limiter = Limiter("10/day", store=url)
    command = [sys.executable, "-c", CHECK_ON_REQUEST.replace(", key)", ", key.strip())"), url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as old:
        print("first", file=old.stdin, flush=True)
        assert old.stdout.readline() == "True False\n"
        assert not any(limiter.check("default", f"n{n}", 10).degraded for n in range(3000))
        assert old.communicate("n0\nlast\n")[0] == "False False\nTrue False\n"
    assert next(tmp_path.rglob("data.mdb")).stat().st_size > 2 * 64 * 1024
    assert [limiter.peek("default", key).remaining for key in ("n0", "first", "last")] == [0, 9, 9]
    limiter.close()


FILLS_THE_DISK = """
import contextlib, os, sys
from asgi_ratelimit import Limiter
limiter = Limiter("2/day", store=f"file://{sys.argv[1]}/store")
assert not any(limiter.check("default", n).degraded for n in range(2000))
with contextlib.suppress(OSError), open(f"{sys.argv[1]}/filler", "wb", buffering=0) as filler:
    while True:
        filler.write(bytes(4096))
decisions = [limiter.check("default", n) for n in range(8000)]
print(all(decisions), decisions[-1].degraded, limiter.check("default", 7999, 2).allowed)
"""


def test_a_full_disk_crashes_no_worker(tmp_path):
    mounting = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.run([*mounting, mount, tmp_path]).returncode:
        pytest.skip("needs mount namespaces")
    program = [sys.executable, "-c", FILLS_THE_DISK, tmp_path]
    command = [*mounting, f'{mount} && exec "$@"', tmp_path, *program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "True True False\n"), result.stderr


NO_DESCRIPTORS = """
import asyncio, os, resource, sys, time
from wsgiref.util import setup_testing_defaults
import fastapi, flask
from asgi_ratelimit import *

sys.modules["gunicorn.arbiter"], os.environ["SERVER_SOFTWARE"] = sys, "gunicorn"
protocol, store, folder = sys.argv[1:]
os.environ["TMPDIR"] = folder
with open(path := f"{folder}/policy.toml", "w") as file:
    file.write('reload = true\\nplans.p = "2/day"')
limiter = Limiter.from_file(path, store=store, prefix=os.path.basename(folder))
asgi, wsgi, loop = fastapi.FastAPI(), flask.Flask("app"), asyncio.new_event_loop()
asgi.add_middleware(RateLimitMiddleware, limiter=limiter)
wsgi.wsgi_app = WSGIRateLimitMiddleware(wsgi.wsgi_app, limiter=limiter)

async def send(message):
    if "status" in message:
        print(message["status"])

def get():
    if protocol == "asgi":
        scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
        loop.run_until_complete(asgi(scope | {"client": ("192.0.2.1", 1)}, None, send))
    else:
        setup_testing_defaults(environ := {"REMOTE_ADDR": "192.0.2.1"})
        list(wsgi(environ, lambda status, *_: print(status[:3])))

"localhost".encode("idna")  # Flask needs this codec for itself
usual = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))
for _ in range(3):
    get()
resource.setrlimit(resource.RLIMIT_NOFILE, usual)
while (stored := limiter.peek("p", Caller.from_ip("192.0.2.1"))).degraded or stored.remaining:
    time.sleep(0.05)  # between looks
get()
"""


@pytest.mark.parametrize("protocol", ["asgi", "wsgi"])
@pytest.mark.parametrize("kind", ["default", "file", "redis"])
def test_a_first_request_needs_no_descriptor(protocol, kind, tmp_path, shared_redis):
    store = {"default": "", "file": f"file://{tmp_path}/s", "redis": shared_redis.url}[kind]
    statuses = output_of(NO_DESCRIPTORS, protocol, store, tmp_path, tmp_path=tmp_path)
    assert statuses.split() == ["404", "404", "429", "429"]


CHILDREN = """
import concurrent.futures, multiprocessing, sys
import billiard
from asgi_ratelimit import Limiter

policy = {"plans": {"p": "5/day"}, "store_timeout": "5s"}
limiter = Limiter(policy, store=sys.argv[1], prefix="kids")

def task(key):
    limiter.check("p", key)

if __name__ == "__main__":
    for library in (multiprocessing.get_context("fork"), billiard):
        child = library.Process(target=task, args=("a",))
        child.start()
        child.join()
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(task, "a").result()
    for library in (multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")):
        with library.Pool(1) as pool:  # on leaving, it kills its workers
            pool.map(task, "aa")
    pool = billiard.Pool(1, maxtasksperchild=1)  # as Celery's prefork
    pool.apply(task, ("a",))
    pool.terminate()
"""


@pytest.mark.parametrize("kind", ["file", "redis"])
def test_a_child_that_exits_loses_no_totals(kind, tmp_path, shared_redis):
    store = shared_redis.url if kind == "redis" else f"file://{tmp_path}/s"
    output_of(CHILDREN, store, tmp_path=tmp_path)
    limiter = Limiter({"plans": {"p": "5/day"}, "store_timeout": "5s"}, store=store, prefix="kids")
    [stats] = limiter.stats("p")
    limiter.close()
    assert (stats.allowed, stats.denied) == (5, 3)
