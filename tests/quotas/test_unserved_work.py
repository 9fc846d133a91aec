"""Work that breaks off is not billed its estimate, however it was written."""

import asyncio
from contextlib import suppress

import flask
import pytest
from asgiref.wsgi import WsgiToAsgi
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, RateLimitMiddleware, WSGIRateLimitMiddleware, cost
from tests.support.asgi_calls import Call, scope_for

ANN = Caller("ann")
QUOTAS = [{"quota": "100/month"}, {"quota": "1000/month", "unit": "tokens"}]
POLICY = {"plans": {"default": QUOTAS}, "routes": [{"match": "/", "cost": {"tokens": 500}}]}


def billed(limiter):
    usages = limiter.usage(ANN)
    assert not any(each.reserved for each in usages)
    return [each.used for each in usages]


def fail():
    raise RuntimeError("the provider is down")


class ProvidersStream:
    """As an SDK gives one. It is no generator."""

    def __init__(self):
        self._chunks = ["a"]

    def __aiter__(self):
        return self

    async def __anext__(self):
        return self._chunks.pop() if self._chunks else fail()


@pytest.mark.parametrize(
    ("response", "amounts"),
    [
        (lambda: StreamingResponse(ProvidersStream()), [0, 0]),
        (lambda: Response("whole", background=BackgroundTask(fail)), [1, 500]),
    ],
    ids=["before its end", "after its end"],
)
async def test_a_response_that_raises(make, response, amounts):
    limiter = make(POLICY, identify=lambda request: ANN)
    with pytest.raises((RuntimeError, ExceptionGroup)):
        await Call(RateLimitMiddleware(response(), limiter))
    assert billed(limiter) == amounts


async def test_a_stream_that_raises_because_its_client_has_left_is_billed(make):
    async def send(message):
        if message.get("body"):
            raise BrokenPipeError

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"a", "more_body": True})

    limiter = make(POLICY, identify=lambda request: ANN)
    with pytest.raises(BrokenPipeError):
        await RateLimitMiddleware(app, limiter)(scope_for(), None, send)
    assert billed(limiter) == [1, 500]


@pytest.mark.parametrize(("status", "amounts"), [(200, [4, 500]), (500, [0, 0])])
def test_an_estimate_that_only_an_inner_middleware_sees(make, status, amounts):
    limiter, app = make(QUOTAS, identify=lambda request: ANN), flask.Flask(__name__)
    app.get("/")(cost(4, tokens=500)(lambda: ("", status)))
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter)
    apps = [app]
    hidden = WsgiToAsgi(lambda environ, start_response: apps[0](environ, start_response))
    assert TestClient(RateLimitMiddleware(hidden, limiter)).get("/").status_code == status
    assert billed(limiter) == amounts


def in_a_hold(limiter, error):
    with limiter.hold("default", ANN, tokens=500):
        raise error


def in_a_generator(limiter, error):
    @limiter.throttle("default", ANN, tokens=500)
    def work():
        yield
        raise error

    list(work())


def in_an_async_generator(limiter, error):
    @limiter.throttle("default", ANN, tokens=500)
    async def work():
        yield
        raise error

    async def read():
        with suppress(type(error)):
            [each async for each in work()]

    asyncio.run(read())


@pytest.mark.parametrize("run", [in_a_hold, in_a_generator, in_an_async_generator])
@pytest.mark.parametrize(
    ("error", "amounts"),
    [
        (SystemExit(), [0, 0]),  # as at gunicorn's time-out
        (KeyboardInterrupt(), [0, 0]),
        (BaseExceptionGroup("", [asyncio.CancelledError(), RuntimeError()]), [0, 0]),
        (asyncio.CancelledError(), [1, 500]),  # as when a client abandons a stream
    ],
    ids=repr,
)
def test_a_hold_that_is_cut_short(make, run, error, amounts):
    limiter = make(QUOTAS)
    with suppress(type(error)):
        run(limiter, error)
    assert billed(limiter) == amounts


def test_a_hold_of_another_limiter_does_not_pay_the_requests_bill(make, site):
    limiter, other = make(QUOTAS, identify=lambda request: ANN), make(QUOTAS)

    def handler():
        with other.hold("default", ANN, tokens=500) as held:
            held.set_cost(tokens=70)
        return 200

    site(limiter).route("/chat", cost(tokens=500), handler=handler).get("/chat")
    assert billed(limiter) == billed(other) == [1, 70]
