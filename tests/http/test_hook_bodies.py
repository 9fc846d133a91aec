"""A hook that reads the body or the form leaves all of it for the app."""

import asyncio
import io

import fastapi
import flask
import httpx
import pytest
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import path
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, RateLimitMiddleware, WSGIRateLimitMiddleware, cost
from tests.integrations.test_django import project  # noqa: F401

MIB = 1024 * 1024
urlpatterns = [
    path("body", lambda request: HttpResponse(request.body)),
    path("stream", lambda request: HttpResponse(request.read())),
    path("form", lambda request: HttpResponse(request.FILES["file"].read())),
]


def echoing(app, limiter, mark=lambda view: view):
    app.post("/body", endpoint="body")(mark(lambda: flask.request.get_data()))
    app.post("/form", endpoint="form")(mark(lambda: dict(flask.request.form)))
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter)
    return app.test_client()


@pytest.mark.parametrize("kind", ["application/x-www-form-urlencoded", "multipart/form-data"])
def test_every_hook_and_then_the_view_gets_the_form(make, kind):
    app, seen = flask.Flask(__name__), []

    def name_in(request, decision=None):
        with app.request_context(request.raw):
            seen.append(flask.request.form["name"])
        return seen[-1]

    limiter = make(
        "1/hour",
        identify=lambda request: Caller(name_in(request)),
        on_decision=name_in,
        on_refused=lambda request, decision: flask.Response(name_in(request), 429),
    )
    client = echoing(app, limiter, cost(lambda request: len(name_in(request))))
    first, other, again = (client.post("/form", data={"name": n}, content_type=kind) for n in "aba")
    assert (first.json, other.json) == ({"name": "a"}, {"name": "b"})
    assert (again.status_code, again.text, "".join(seen)) == (429, "a", "aaabbbaaaa")


READS = {
    "nothing": lambda stream: None,
    "a part": lambda stream: stream.read(3),
    "a line": lambda stream: stream.readline(),
    "lines": list,
    "all, and closes": lambda stream: (stream.read(), stream.close()),
    "a part, and fails": lambda stream: stream.read(3) / 0,
}


@pytest.mark.parametrize("hook_reads", READS)
@pytest.mark.parametrize("app_reads", [lambda s: s.read(), b"".join, lambda s: s.read(99)])
def test_however_the_stream_is_read(make, hook_reads, app_reads):
    def identify(request):
        READS[hook_reads](request.raw["wsgi.input"])

    app = WSGIRateLimitMiddleware(
        lambda environ, start: [app_reads(environ["wsgi.input"])], make("9/hour", identify=identify)
    )
    environ = {"REQUEST_METHOD": "PUT", "wsgi.input": io.BytesIO(b"first\nsecond\nlast")}
    assert app(environ, None) == [b"first\nsecond\nlast"]


@pytest.mark.parametrize(("size", "failures"), [(MIB, 0), (MIB + 1, 1), (3 * MIB, 1)])
def test_past_a_mebibyte_the_hook_fails_and_the_view_does_not(make, logged, size, failures):
    app = flask.Flask(__name__)

    def identify(request):
        with app.request_context(request.raw):
            return Caller(str(len(flask.request.get_data())))

    body = (bytes(range(251)) * (size // 251 + 1))[:size]
    assert echoing(app, make("9/hour", identify=identify)).post("/body", data=body).data == body
    assert len(logged("at most 1 MiB")) == failures


def test_a_hook_that_puts_the_body_back_itself(make):
    def identify(request):
        request.raw["wsgi.input"] = io.BytesIO(request.raw["wsgi.input"].read(3).upper())

    client = echoing(flask.Flask(__name__), make("9/hour", identify=identify))
    assert client.post("/body", data="abc").text == "ABC"


DJANGO_READS = {
    "form": lambda request: request.POST["name"],
    "body": lambda request: request.body,
    "stream": lambda request: request.read(10),
    "server's stream": lambda request: request.META.get("wsgi.input", request).read(10),
}


@pytest.mark.parametrize("size", [5, 2 * MIB])
@pytest.mark.parametrize("view", ["body", "stream", "form"])
@pytest.mark.parametrize("reads", DJANGO_READS)
@pytest.mark.parametrize("mode", ["wsgi", "asgi", "async hook"])
def test_django(make, logged, mode, reads, view, size):
    def identify(request):
        assert DJANGO_READS[reads](request.raw["django.request"])

    async def identify_async(request):
        identify(request)

    settings.ROOT_URLCONF = __name__
    hook = identify_async if mode == "async hook" else identify
    settings.RATELIMIT_LIMITER = make("9/hour", identify=hook)
    sent = httpx.Request(
        "POST", f"http://s/{view}", data={"name": "a"}, files={"file": b"x" * size}
    )
    body = sent.read()
    if mode == "wsgi":
        answer = httpx.Client(transport=httpx.WSGITransport(WSGIHandler())).send(sent)
    else:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(ASGIHandler()))
        answer = asyncio.run(client.send(sent))
    assert answer.content == (b"x" * size if view == "form" else body)
    assert not logged("failed")


def test_under_asgi_a_hook_cannot_take_the_body(make, logged):
    async def identify(request):
        await fastapi.Request(request.raw).body()

    app = fastapi.FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=make("9/hour", identify=identify))

    @app.post("/")
    def echo(body: dict):
        return body

    assert TestClient(app).post("/", json={"a": 1}).json() == {"a": 1}
    assert logged("identify failed")
