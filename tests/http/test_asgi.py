import asyncio
import contextvars
import weakref

import pytest
from fastapi import BackgroundTasks, FastAPI, WebSocket
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import StreamingResponse
from starlette.testclient import TestClient, WebSocketDenialResponse
from starlette.websockets import WebSocketDisconnect

from asgi_ratelimit import Caller, RateLimitMiddleware, add_cost, cost, set_cost
from tests.support.asgi_calls import Call, let_others_run, ok, scope_for
from tests.support.sites import PEER
from tests.support.stores import only_on
from tests.support.waiting import is_waiting

pytestmark = pytest.mark.fastapi

ORIGIN = {"Origin": "https://app.example"}
PREFLIGHT = ORIGIN | {"Access-Control-Request-Method": "GET"}


def limited(limiter):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    app.get("/")(lambda: "ok")
    return app


def test_inside_cors_a_browser_can_read_the_refusal(store, logged):
    app = limited(store.limiter("2/minute"))
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    client = TestClient(app)
    for _ in range(2):
        assert client.options("/", headers=PREFLIGHT).status_code == 200
        assert client.get("/", headers=ORIGIN).status_code == 200
    refused = client.get("/", headers=ORIGIN)
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (429, "*")
    assert "Retry-After" in refused.headers["access-control-expose-headers"].split(", ")
    assert not logged("CORS")


def test_outside_cors_is_one_warning_and_preflights_are_free(make, logged):
    app = FastAPI()
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    app.add_middleware(RateLimitMiddleware, limiter=make("0/minute"))
    with TestClient(app) as client:
        assert client.options("/", headers=PREFLIGHT).status_code == 200
        assert client.options("/").status_code == 429
    assert len(logged("outside CORSMiddleware")) == 1


def test_cors_that_would_hide_our_headers_is_one_warning(make, logged):
    app = limited(make("9/minute"))
    app.add_middleware(CORSMiddleware, allow_origins=["*"], expose_headers=["ETag"])
    TestClient(app).get("/")
    assert len(logged("expose_headers")) == 1


def test_a_preflight_that_nothing_will_answer_is_charged(make):
    assert TestClient(limited(make("0/minute"))).options("/", headers=PREFLIGHT).status_code == 429


async def test_a_stream_passes_chunk_by_chunk(store):
    async def stream(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": iter([(b"a", b"b")])})
        for n in range(10):
            assert len(call.messages) == n + 1
            await send({"type": "http.response.body", "body": b"%d" % n, "more_body": n < 9})

    call = Call(RateLimitMiddleware(stream, store.limiter(["9/hour", {"concurrent": 1}])))
    assert (await call, call.headers["a"], call.headers["x-ratelimit-remaining"]) == (200, "b", "8")
    assert b"".join(message["body"] for message in call.messages[1:]) == b"0123456789"


def with_socket(app):
    @app.websocket("/feed")
    async def feed(websocket: WebSocket):
        await websocket.accept()
        await websocket.close()

    return app


def test_the_second_websocket_handshake_is_refused(store):
    client = TestClient(with_socket(limited(store.limiter("1/minute"))))
    with client.websocket_connect("/feed") as session:
        assert (b"x-ratelimit-remaining", b"0") in session.extra_headers
    with pytest.raises(WebSocketDenialResponse) as refused, client.websocket_connect("/feed"):
        pass
    assert (refused.value.status_code, refused.value.headers["retry-after"]) == (429, "60")


async def test_a_server_without_denial_responses_gets_a_close(make):
    call = Call(RateLimitMiddleware(ok, make("0/minute")), type="websocket")
    await call
    assert call.messages == [{"type": "websocket.close", "code": 1013}]


def test_a_refusal_raised_on_an_open_socket_closes_it(make):
    app = limited(limiter := make("1/hour"))

    @app.websocket("/feed")
    async def feed(websocket: WebSocket):
        await websocket.accept()
        await limiter.aacquire("default", "a", 2)

    with (
        TestClient(app).websocket_connect("/feed") as session,
        pytest.raises(WebSocketDisconnect) as end,
    ):
        session.receive_text()
    assert end.value.code == 1013


async def test_lifespan_passes_through(make):
    async def app(scope, receive, send):
        await send({"type": "lifespan.startup.complete"})

    call = Call(RateLimitMiddleware(app, make("0/minute")), type="lifespan")
    await call
    assert call.messages == [{"type": "lifespan.startup.complete"}]


def endless(limiter):
    app = limited(limiter)

    @app.get("/stream")
    async def stream():
        async def chunks():
            set_cost(30)
            yield "first"
            await asyncio.Event().wait()

        return StreamingResponse(chunks())

    return app


@pytest.mark.parametrize("ending", ["drop", "cancel"])
async def test_a_dropped_stream_returns_its_slot_and_is_settled(store, ending):
    app = endless(store.limiter([{"concurrent": 1}, {"rate": "100/hour", "refundable": True}]))
    stream = Call(app, "/stream")
    await stream.streaming.wait()
    refused = Call(app)
    assert (await refused, refused.headers["retry-after"]) == (429, "1")
    stream.drop() if ending == "drop" else stream.task.cancel()
    await asyncio.wait([stream.task])
    after = Call(app)
    assert (await after, after.headers["x-ratelimit-remaining"]) == (200, "69")


async def test_a_request_may_wait_for_a_slot(store):
    app = endless(store.limiter([{"concurrent": 1, "max_wait": "1m"}]))
    stream = Call(app, "/stream")
    await stream.streaming.wait()
    waiting = Call(app)
    assert await is_waiting(waiting.task)
    stream.drop()
    assert (await stream, await waiting) == (200, 200)


@only_on(["file", "redis"])
async def test_a_long_stream_keeps_its_slot(store, tick):
    app = endless(store.limiter([{"concurrent": 1}]))
    stream = Call(app, "/stream")
    await stream.streaming.wait()
    for _ in range(2):
        tick(6)
    assert await Call(app) == 429
    stream.drop()
    assert (await stream, await Call(app)) == (200, 200)


async def test_the_slot_is_free_before_background_tasks_and_their_costs_count(store):
    limiter = store.limiter([{"concurrent": 1}, {"rate": "100/hour", "refundable": True}])
    app, during = limited(limiter), []

    async def afterwards():
        during.append(await Call(app))
        add_cost(5)

    @app.get("/work")
    @cost(10)
    async def work(tasks: BackgroundTasks):
        tasks.add_task(afterwards)
        tasks.add_task(add_cost, 2)

    assert (await Call(app, "/work"), during) == (200, [200])
    assert (await limiter.apeek("default", Caller.from_ip(PEER))).remaining == 100 - 17 - 1


async def test_a_task_that_outlives_its_request_is_still_charged(make):
    app, tasks, go = limited(limiter := make("100/hour")), [], asyncio.Event()

    async def later():
        await go.wait()
        add_cost(5)

    @app.get("/work")
    async def work():
        tasks.append(asyncio.create_task(later()))

    await Call(app, "/work")
    go.set()
    await tasks[0]
    await asyncio.sleep(0)
    assert limiter.peek("default", Caller.from_ip(PEER)).remaining == 94


@pytest.mark.parametrize("through_task_group", [False, True])
def test_a_refusal_inside_a_mounted_app_is_a_429(store, through_task_group):
    login = {"rate": "1/hour", "refundable": True}
    limiter = store.limiter({"plans": {"p": "9/hour"}, "limits": {"login": login}})
    app, inner = limited(limiter), FastAPI()
    if through_task_group:
        inner.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, onward: onward(request))
    app.mount("/inner", inner)

    @inner.post("/login")
    async def login():
        async with limiter.attempt("login", "a"):
            return "wrong password"

    client = TestClient(app)
    assert client.post("/inner/login").status_code == 200
    refused = client.post("/inner/login")
    assert (refused.status_code, refused.json()["violated-policies"]) == (429, ["login"])


def test_one_limiter_on_an_app_and_its_mount_charges_once(make):
    app = limited(limiter := make("9/hour"))
    app.mount("/inner", limited(limiter))
    assert TestClient(app).get("/inner/").headers.get_list("x-ratelimit-remaining") == ["8"]


@pytest.mark.parametrize(("outer", "inner"), [("9/hour", "2/hour"), ("2/hour", "9/hour")])
def test_of_two_limiters_the_tighter_speaks(make, outer, inner):
    app = limited(make(outer))
    app.mount("/inner", limited(make(inner)))
    answers = [TestClient(app).get("/inner/") for _ in range(3)]
    assert [a.headers.get_list("x-ratelimit-remaining") for a in answers] == [["1"], ["0"], ["0"]]


async def test_async_hooks(make):
    seen = []

    async def identify(request):
        return Caller("a")

    async def on_refused(request, decision):
        return ok

    async def on_decision(request, decision):
        seen.append(decision.caller)

    limiter = make("0/hour", identify=identify, on_refused=on_refused, on_decision=on_decision)
    assert (await Call(RateLimitMiddleware(ok, limiter)), seen) == (200, [Caller("a")])


async def test_a_refusal_after_the_app_closed_its_socket_sends_nothing_more(make):
    limiter = make({"limits": {"never": "0/hour"}})

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.close"})
        limiter.attempt("never", "ann").__enter__()

    call = Call(RateLimitMiddleware(app, limiter), type="websocket")
    await call
    assert [message["type"] for message in call.messages] == ["websocket.accept", "websocket.close"]


async def test_a_servers_keep_alive_timer_does_not_keep_the_request_alive(make):
    timers, scopes = [], []

    def identify(request):
        scopes.append(weakref.ref(request.raw["marker"]))

    async def send(message):
        if message["type"] == "http.response.body":
            timers.append(contextvars.copy_context())

    app = RateLimitMiddleware(ok, make("9/hour", identify=identify))
    await app(scope_for(marker=asyncio.Event()), None, send)
    assert (len(timers), scopes[0]()) == (1, None)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ({"type": "http.response.pathsend", "path": "/a"}, 200),
        ({"type": "http.response.zerocopysend", "file": 0}, 200),
        ({"type": "http.response.zerocopysend", "file": 0, "more_body": True}, 429),
    ],
)
async def test_a_slot_returns_when_a_file_ends_the_response(make, message, status):
    done = asyncio.Event()

    async def sends_a_file(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send(message)
        await done.wait()

    app = RateLimitMiddleware(sends_a_file, make([{"concurrent": 1}]))
    first = Call(app)
    await let_others_run()
    second = Call(app)
    await let_others_run()
    done.set()
    assert [await first, await second] == [200, status]
