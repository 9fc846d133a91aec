"""A stream whose client leaves is closed, and paid for, by its own request."""

import asyncio
import gc
import itertools
import threading
import types
from contextlib import suppress
from contextvars import Context
from importlib.metadata import version

import django
import falcon.asgi
import fastapi
import flask
import litestar
import litestar.response
import pytest
import quart
import sse_starlette
import trio
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import StreamingHttpResponse
from django.test import override_settings
from django.urls import path
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from werkzeug.test import create_environ

from asgi_ratelimit import (
    Caller,
    RateLimitExceeded,
    RateLimitMiddleware,
    WSGIRateLimitMiddleware,
    set_cost,
)
from tests.support.asgi_calls import Call, let_others_run, ok, scope_for

ANN, BOB = "198.51.100.7", "198.51.100.8"
ESTIMATE, REAL = 5000, 600
POLICY = {
    "plans": {"default": ["10000/day", {"concurrent": 1}]},
    "limits": {"model": [{"rate": "10000/day", "unit": "tokens"}, {"concurrent": 1}]},
    "routes": [{"match": "/", "cost": ESTIMATE}],
}


@pytest.fixture(autouse=True)
def no_collector(caplog):
    gc.disable()
    yield
    gc.enable()
    assert not [each for each in caplog.get_records("call") if each.levelname == "ERROR"]


@pytest.fixture
def limiter(make):
    return make(POLICY)


def standing(limiter, name, key):
    """What has been spent, and how many slots are taken."""

    def slots_taken():
        amounts = {"tokens": 0} if name == "model" else {"cost": 0}
        with suppress(RateLimitExceeded), limiter.hold(name, key, timeout=0, **amounts):
            return 0
        return 1

    return [limiter.peek(name, key).limits[0].used, Context().run(slots_taken)]


def bill(limiter, address):
    return standing(limiter, "default", Caller.from_ip(address))


def in_a_cycle(thing):
    cycle = [thing]
    cycle.append(cycle)
    return thing


class Streams:
    """Endless streams of each kind, which report their cost only as they are closed."""

    def __init__(self, limiter, kind):
        self.limiter, self.kind = limiter, kind
        self.is_async = kind.startswith("async")
        self.bills_at_close = []

    def __call__(self):
        return in_a_cycle(self.function()())

    def function(self):
        plain, nested, holding = (
            (self.async_plain, self.async_nested, self.async_holding)
            if self.is_async
            else (self.plain, self.nested, self.holding)
        )
        throttled = self.limiter.throttle("model", "all", tokens=ESTIMATE)(plain)
        return {
            "plain": plain,
            "nested": lambda: nested(nested(plain())),
            "holding": holding,
            "nested holding": lambda: nested(holding()),
            "throttled": throttled,
            "nested throttled": lambda: nested(throttled()),
        }[self.kind.removeprefix("async ")]

    def report(self):
        self.bills_at_close.append(bill(self.limiter, ANN))
        set_cost(REAL, tokens=REAL + 1)

    def plain(self):
        try:
            while True:
                yield "word"
        finally:
            self.report()

    def nested(self, inner):
        for word in inner:
            yield word.upper()

    def holding(self):
        with self.limiter.hold("model", "all", tokens=ESTIMATE):
            yield from self.plain()

    async def async_plain(self):
        try:
            while True:
                yield "word"
        finally:
            await let_others_run()
            self.report()

    async def async_nested(self, inner):
        async for word in inner:
            yield word.upper()

    async def async_holding(self):
        async with self.limiter.hold("model", "all", tokens=ESTIMATE):
            try:
                while True:
                    yield "word"
            finally:
                self.report()

    def check(self, keeps_slot=True):
        assert self.bills_at_close == [[ESTIMATE, int(keeps_slot)]]  # the request was still open
        assert bill(self.limiter, ANN) == [REAL, 0]
        has_hold = self.kind.endswith(("holding", "throttled"))
        assert standing(self.limiter, "model", "all") == [REAL + 1 if has_hold else 0, 0]


SYNC = ["plain", "nested", "holding", "nested holding", "throttled", "nested throttled"]
ASYNC = [f"async {kind}" for kind in SYNC]


async def passing_on(request, call_next):
    return await call_next(request)


def on_fastapi(limiter, stream, response=StreamingResponse):
    app = fastapi.FastAPI()
    app.get("/")(lambda: response(stream()))
    return RateLimitMiddleware(app, limiter)


def around_base_middleware(limiter, stream):
    app = on_fastapi(limiter, stream)
    app.app.add_middleware(BaseHTTPMiddleware, dispatch=passing_on)
    return app


def behind_base_middleware(limiter, stream):
    return BaseHTTPMiddleware(on_fastapi(limiter, stream), passing_on)


def on_sse_starlette(limiter, stream):
    return on_fastapi(limiter, stream, sse_starlette.EventSourceResponse)


def on_litestar(limiter, stream, response=litestar.response.Stream):
    @litestar.get("/")
    async def endpoint() -> litestar.Response:
        return response(stream())

    return RateLimitMiddleware(litestar.Litestar([endpoint], logging_config=None), limiter)


def on_litestar_events(limiter, stream):
    return on_litestar(limiter, stream, litestar.response.ServerSentEvent)


def on_quart(limiter, stream):
    app = quart.Quart(__name__)
    app.get("/")(lambda: stream())
    return RateLimitMiddleware(app, limiter)


def on_quart_async(limiter, stream):
    async def view():
        return stream()

    app = quart.Quart(__name__)
    app.get("/")(view)
    return RateLimitMiddleware(app, limiter)


FRAMEWORKS = [
    on_fastapi,
    around_base_middleware,
    behind_base_middleware,
    on_sse_starlette,
    on_litestar,
    on_litestar_events,
    on_quart,
    on_quart_async,
]


def release_of(package):
    return tuple(map(int, version(package).split(".")[:2]))


async def leave(app, spec="2.3", after=2):
    """Ann reads some messages and leaves. From ASGI 2.4 on, sending then raises."""
    incoming, sent = asyncio.Queue(), itertools.count(1)
    incoming.put_nowait({"type": "http.request"})

    async def send(message):
        if next(sent) > after:
            if spec == "2.4":
                raise ConnectionResetError
            incoming.put_nowait({"type": "http.disconnect"})
            await let_others_run()

    others = asyncio.all_tasks()
    try:
        await app(scope_for(asgi={"version": "3.0", "spec_version": spec}), incoming.get, send)
    except* (ConnectionResetError, ClientDisconnect):  # older Starlettes raise it in a group
        pass
    if isinstance(app, BaseHTTPMiddleware):  # which cancels the limiter, and does not wait
        await asyncio.gather(*asyncio.all_tasks() - others, return_exceptions=True)


@pytest.mark.parametrize("kind", SYNC + ASYNC)
@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_stream_is_closed_before_its_request_is_settled(limiter, framework, kind):
    streams = Streams(limiter, kind)
    await leave(framework(limiter, streams), after=3)
    # A newer BaseHTTPMiddleware completes the response, and slots return before its last message.
    completes = framework is around_base_middleware and release_of("starlette") > (0, 37)
    streams.check(keeps_slot=not completes)


@pytest.mark.fastapi
@pytest.mark.parametrize("kind", ["nested throttled", "async nested throttled"])
@pytest.mark.parametrize("framework", FRAMEWORKS[:3])
async def test_also_where_sending_raises(limiter, framework, kind):
    streams = Streams(limiter, kind)
    await leave(framework(limiter, streams), "2.4")
    streams.check()


@pytest.mark.parametrize("kind", ["plain", "throttled", "async plain", "async throttled"])
@pytest.mark.parametrize("response", [None, "StreamingResponse", "EventSourceResponse"])
async def test_a_fastapi_endpoint_that_is_itself_a_generator(limiter, response, kind):
    pytest.importorskip("fastapi.sse")
    app, streams = fastapi.FastAPI(), Streams(limiter, kind)
    options = {"response_class": getattr(fastapi.responses, response)} if response else {}
    app.get("/", **options)(streams.function())
    await leave(RateLimitMiddleware(app, limiter))
    streams.check()


@pytest.mark.parametrize("kind", ASYNC)
async def test_an_async_stream_needs_no_help_from_its_framework(limiter, kind):
    class Resource:
        async def on_get(self, req, resp):
            resp.stream = streams.function()()

    app, streams = falcon.asgi.App(), Streams(limiter, kind)
    app.add_route("/", Resource())
    await leave(RateLimitMiddleware(app, limiter), "2.4")
    streams.check()


@pytest.mark.parametrize("kind", ["throttled", "async nested throttled"])
async def test_a_websocket_pays_for_the_generator_that_it_was_reading(limiter, kind):
    app, streams = fastapi.FastAPI(), Streams(limiter, kind)

    @app.websocket("/")
    async def feed(socket: fastapi.WebSocket):
        await socket.accept()
        words = streams.function()()
        await anext(words) if streams.is_async else next(words)
        await socket.receive_text()

    async def receive():
        return {"type": f"websocket.{next(events)}", "code": 1001}

    events, scope = iter(["connect", "disconnect"]), scope_for(type="websocket")
    with pytest.raises(fastapi.WebSocketDisconnect):
        await RateLimitMiddleware(app, limiter)(scope, receive, asyncio.Queue().put)
    streams.check()


@pytest.mark.parametrize("kind", ["throttled", "async throttled"])
async def test_a_stream_that_never_started_takes_nothing(limiter, kind):
    streams = Streams(limiter, kind)
    await leave(on_fastapi(limiter, streams), "2.4", after=0)
    assert streams.bills_at_close == []
    assert (bill(limiter, ANN), standing(limiter, "model", "all")) == ([ESTIMATE, 0], [0, 0])


async def test_a_stream_that_only_the_endpoint_started_is_closed(limiter):
    def with_first_word_read():
        words = streams.function()()
        return itertools.chain([next(words)], words)

    streams = Streams(limiter, "throttled")
    await leave(on_fastapi(limiter, with_first_word_read), "2.4", after=0)
    streams.check()


async def test_a_step_that_is_running_in_a_thread_is_closed_once_it_yields(limiter):
    is_stepping, may_yield, closers = threading.Event(), threading.Event(), []

    def slow():
        try:
            is_stepping.set()
            may_yield.wait(30)
            yield "word"
        finally:
            closers.append(threading.current_thread())
            set_cost(REAL)

    call = Call(on_quart(limiter, lambda: in_a_cycle(slow())))
    await asyncio.to_thread(is_stepping.wait, 30)
    call.drop()
    await let_others_run()
    assert bill(limiter, ANN) == [ESTIMATE, 1]
    may_yield.set()
    await call
    assert bill(limiter, ANN) == [REAL, 0]
    assert closers != [threading.current_thread()]


async def test_a_cancelled_stream_lets_go_of_the_generator_in_its_variable(limiter):
    async def relay():
        upstream = streams.function()()
        yield await anext(upstream)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError as error:
            in_a_cycle(error)
            raise

    streams = Streams(limiter, "async throttled")
    call = Call(on_fastapi(limiter, relay))
    await call.streaming.wait()
    call.drop()
    await call
    streams.check()


async def test_a_stream_that_fails_to_close_is_logged_and_settled(limiter, caplog):
    def words():
        try:
            yield from itertools.repeat("word")
        finally:
            set_cost(REAL)
            raise OSError("no database")

    await leave(on_fastapi(limiter, words))
    assert bill(limiter, ANN) == [REAL, 0]
    assert "no database" in caplog.text
    caplog.clear()


async def test_a_stream_reports_to_the_hold_of_a_dependency(limiter):
    if release_of("fastapi") < (0, 118):
        pytest.skip("this FastAPI ends a dependency before the stream begins")

    async def holding():
        async with limiter.hold("model", "all", tokens=ESTIMATE):
            yield

    def words():
        yield "word"
        set_cost(tokens=REAL)

    app = fastapi.FastAPI(dependencies=[fastapi.Depends(holding)])
    app.get("/")(lambda: StreamingResponse(words()))
    await Call(RateLimitMiddleware(app, limiter))
    assert standing(limiter, "model", "all") == [REAL, 0]


def test_on_trio(limiter):
    async def send(message):
        if message.get("body"):
            raise ConnectionResetError

    async def main():
        scope = scope_for(asgi={"version": "3.0", "spec_version": "2.4"})
        try:
            await on_fastapi(limiter, streams)(scope, trio.sleep_forever, send)
        except* (ConnectionResetError, ClientDisconnect):
            pass
        streams.check()

    streams = Streams(limiter, "async nested holding")
    trio.run(main)


async def test_what_the_app_still_uses_is_left_open(limiter, tmp_path):
    async def numbers():
        for number in range(3):
            yield number

    async def endpoint():
        await anext(kept)
        return StreamingResponse(file)

    app, kept = fastapi.FastAPI(), numbers()
    app.get("/")(endpoint)
    (tmp_path / "words").write_text("word\n" * 9)
    with (tmp_path / "words").open() as file:
        await leave(RateLimitMiddleware(app, limiter))
        assert (file.closed, [number async for number in kept]) == (False, [1, 2])


# Generators that no response holds, and which the collector finds during Bob's work


async def abandon(streams):
    words = streams()
    await anext(words) if streams.is_async else next(words)


@pytest.mark.parametrize("kind", SYNC + ASYNC)
async def test_the_collector_bills_nobody_else(limiter, kind):
    async def app(scope, receive, send):
        if scope["client"][0] == ANN:
            await abandon(streams)
        else:
            gc.collect(0)
            await let_others_run()
        await ok(scope, receive, send)

    streams, limited = Streams(limiter, kind), RateLimitMiddleware(app, limiter)
    await Call(limited)
    await Call(limited, peer=BOB)
    while not streams.bills_at_close or standing(limiter, "model", "all")[1]:
        await asyncio.sleep(0)
    await let_others_run()
    assert bill(limiter, BOB) == [ESTIMATE, 0]
    is_traced = streams.is_async or kind.endswith("throttled")
    assert bill(limiter, ANN) == [REAL if is_traced else ESTIMATE, 0]


@pytest.mark.parametrize("kind", ["plain", "async plain"])
async def test_nor_does_it_bill_another_hold(limiter, kind):
    streams = Streams(limiter, kind)
    async with limiter.hold("model", "ann", tokens=ESTIMATE):
        await abandon(streams)
    async with limiter.hold("model", "bob", tokens=7):
        gc.collect(0)
        while not streams.bills_at_close:
            await asyncio.sleep(0)
    assert standing(limiter, "model", "bob") == [7, 0]


def test_a_hold_in_a_collected_generator_leaves_the_interrupted_work_in_reach(limiter):
    def words():
        try:
            yield
        finally:
            with limiter.hold("model", "ann", tokens=1):
                pass

    next(in_a_cycle(words()))
    with limiter.hold("model", "bob", tokens=7):
        gc.collect(0)
        set_cost(tokens=REAL)
    assert standing(limiter, "model", "bob") == [REAL, 0]


def test_a_collection_hides_no_work_from_other_threads(limiter):
    def spend():
        with limiter.hold("model", "bob", tokens=7):
            set_cost(tokens=REAL)

    def words():
        try:
            yield
        finally:
            (thread := threading.Thread(target=spend)).start()
            thread.join()

    next(in_a_cycle(words()))
    gc.collect(0)
    assert standing(limiter, "model", "bob") == [REAL, 0]


# Django and WSGI


@pytest.fixture
def on_django(limiter):
    if not settings.configured:
        settings.configure(SECRET_KEY="only for tests")
        django.setup(set_prefix=False)
    urls = types.ModuleType("urls")

    def build(handler, stream):
        urls.urlpatterns = [path("", lambda request: StreamingHttpResponse(stream()))]
        return handler()

    with override_settings(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=urls,
        MIDDLEWARE=["asgi_ratelimit.django.RateLimitMiddleware"],
        RATELIMIT_LIMITER=limiter,
    ):
        yield build


@pytest.mark.skipif(django.VERSION < (5,), reason="it does not notice that a client has left")
@pytest.mark.parametrize("kind", ASYNC)
async def test_django_under_asgi(limiter, on_django, kind):
    streams = Streams(limiter, kind)
    await leave(on_django(ASGIHandler, streams))
    streams.check()


@pytest.mark.parametrize("kind", SYNC)
@pytest.mark.parametrize("framework", ["django", "flask", "plain", "without close"])
def test_wsgi(limiter, on_django, framework, kind):
    def app(environ, start_response):
        start_response("200 OK", [])
        return streams() if framework == "plain" else map(str.encode, streams.function()())

    streams = Streams(limiter, kind)
    if framework == "flask":
        app = flask.Flask(__name__)
        app.get("/")(lambda: flask.stream_with_context(streams()))
    is_django = framework == "django"
    app = on_django(WSGIHandler, streams) if is_django else WSGIRateLimitMiddleware(app, limiter)
    body = app(create_environ(environ_base={"REMOTE_ADDR": ANN}), lambda *_: None)
    chunks = iter(body)
    assert next(chunks) and next(chunks)
    body.close()
    streams.check()
