"""What the real servers run. POLICY in the environment is the policy, as JSON or a file's path."""

import json
import os
import time

import fastapi
import flask
from starlette.responses import PlainTextResponse

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware, exempt, limit

observers = []
if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
    from asgi_ratelimit.prometheus import Metrics

    observers.append(Metrics())

if os.environ["POLICY"].startswith("{"):
    limiter = Limiter(json.loads(os.environ["POLICY"]), on_decision=observers)
else:
    limiter = Limiter.from_file(os.environ["POLICY"])
# Two limiters that only their place in this file tells apart.
first = Limiter("5/day")
second = Limiter("5/day")
# In a master that preloads the app, this opens the store before the workers are forked.
first.check("default", "start-up")

asgi = fastapi.FastAPI()
asgi.add_middleware(RateLimitMiddleware, limiter=limiter)
wsgi = flask.Flask(__name__)
wsgi.wsgi_app = WSGIRateLimitMiddleware(wsgi.wsgi_app, limiter=limiter)


def route(path):
    def add(view):
        asgi.get(path, response_class=PlainTextResponse)(view)
        return wsgi.get(path)(view)

    return add


@route("/")
def worker():
    return str(os.getpid())


@route("/twins")
@exempt
def twins():
    return " ".join(str(int(each.check("default", "a").allowed)) for each in (first, second))


@route("/hold")
def hold():
    print(f"holding in {os.getpid()}", flush=True)
    time.sleep(60)  # until the worker is killed


tenants = {}


@route("/tenants")
@exempt
def tenants_in_any_order():
    """What each tenant has left. Neighbouring workers build their limiters in other orders."""
    names = ["a", "b", "ratelimit"]
    first = os.getpid() % len(names)
    for name in names[first:] + names[:first]:
        if name not in tenants:
            tenants[name] = Limiter("9000/6 days", prefix=name)
    costs = zip(names, (1, 10, 100), strict=True)
    return " ".join(str(tenants[name].check("default", "x", n).remaining) for name, n in costs)


if mark := os.environ.get("MARK"):
    limit(mark)(worker)
if os.environ.get("BAD_MARK"):
    limit("nope")(worker)


@asgi.websocket("/feed")
async def feed(websocket: fastapi.WebSocket):
    await websocket.accept()
    await websocket.close()
