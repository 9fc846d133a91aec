"""What Python programs expect: subclassing, patching, pickling and loosely typed headers."""

import asyncio
import copy
import dataclasses
import inspect
import pickle
import weakref
from http import HTTPStatus
from unittest import mock

import pytest

from asgi_ratelimit import (
    Decision,
    Limiter,
    RateLimitExceeded,
    RateLimitMiddleware,
    WSGIRateLimitMiddleware,
)


async def answer_of(app, path="/", **scope):
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "headers": []} | scope
    await app({"client": ("203.0.113.1", 1)} | scope, receive, send)
    return sent[0]["status"], {bytes(name): bytes(value) for name, value in sent[0]["headers"]}


def sending(status=200, headers=()):
    async def app(scope, receive, send):
        assert inspect.iscoroutinefunction(send)  # asgiref warns of any other
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await asyncio.create_task(send({"type": "http.response.body"}))

    return app


def wsgi_answer_of(app):
    sent = []
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": "203.0.113.1"}
    list(app(environ, lambda status, headers: sent.append((int(status[:3]), dict(headers)))))
    return sent[0]


def starting(headers):
    def app(environ, start_response):
        start_response("200 OK", headers)
        return [b""]

    return app


async def test_the_asgi_middleware_can_be_subclassed(make):
    class Sparing(RateLimitMiddleware):
        async def __call__(self, scope, receive, send):
            app = self.app if scope["path"] == "/free" else super().__call__
            await app(scope, receive, send)

    app = Sparing(sending(), make("1/minute"))
    assert [(await answer_of(app, path))[0] for path in ("/", "/", "/free")] == [200, 429, 200]


def test_the_wsgi_middleware_can_be_subclassed(make):
    class Counting(WSGIRateLimitMiddleware):
        calls = 0

        def __call__(self, environ, start_response):
            self.calls += 1
            return super().__call__(environ, start_response)

    app = Counting(starting([]), make("1/minute"))
    assert ([wsgi_answer_of(app)[0] for _ in range(2)], app.calls) == ([200, 429], 2)


def test_a_limiter_can_be_subclassed_patched_and_weakly_referred_to():
    class Own(Limiter):
        pass

    limiter = Own({"plans": {"p": "1/minute"}}, store="memory://")
    for target in (limiter, Limiter):
        with mock.patch.object(
            target, "check", autospec=True, return_value=Decision(allowed=False)
        ):
            assert not limiter.check("p", "ann")
    assert weakref.ref(limiter)().check("p", "ann")


@pytest.mark.parametrize("origin", [[], [[b"origin", b"https://app.example"]]])
@pytest.mark.parametrize("status", [HTTPStatus.OK, HTTPStatus.PERMANENT_REDIRECT, 500])
@pytest.mark.parametrize("kind", [list, tuple, iter])
async def test_asgi_headers_may_be_any_iterable_of_pairs(make, kind, status, origin):
    theirs = kind([[b"a", b"1"], (b"b", bytearray(b"2")), [b"x-ratelimit-limit", b"0"]])
    app = RateLimitMiddleware(sending(status, theirs), make("5/minute"))
    sent, headers = await answer_of(app, headers=kind(origin), client=["203.0.113.1", 1])
    assert (sent, headers[b"a"], headers[b"b"]) == (status, b"1", b"2")
    assert headers[b"x-ratelimit-limit"] == b"5"


@pytest.mark.parametrize("kind", [list, tuple])
def test_wsgi_headers_that_a_lenient_server_accepts_are_passed_on(make, kind):
    app = WSGIRateLimitMiddleware(starting(kind([["A", "1"], ("B", 2)])), make("5/minute"))
    _, headers = wsgi_answer_of(app)
    assert (headers["A"], headers["B"], headers["X-RateLimit-Limit"]) == ("1", 2, "5")


@pytest.mark.parametrize(
    "plan", ["1/minute", "1/month", {"rate": "1/minute", "algorithm": "sliding_window"}]
)
def test_a_refusal_can_be_pickled_and_copied(make, plan):
    limiter = make({"plans": {"p": plan}})
    limiter.check("p", "ann")
    refusal = RateLimitExceeded(limiter.check("p", "ann"))
    for twin in (pickle.loads(pickle.dumps(refusal)), copy.deepcopy(refusal)):
        assert (str(twin), twin.decision) == (str(refusal), refusal.decision)
        assert twin.decision.limits == refusal.decision.limits
    assert dataclasses.asdict(refusal.decision)["remaining"] == 0


async def test_one_requests_error_reaches_no_other(make):
    async def observer(request, decision):
        await asyncio.sleep(0)

    async def app(scope, receive, send):
        await asyncio.sleep(0)
        if scope["path"] == "/broken":
            raise LookupError
        await sending()(scope, receive, send)

    limiter = make({"plans": {"p": {"concurrent": 50}}}, on_decision=observer)
    limited = RateLimitMiddleware(app, limiter)
    calls = [answer_of(limited, path) for path in ["/broken", "/"] * 10]
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(each) for each in answers] == [LookupError, tuple] * 10
