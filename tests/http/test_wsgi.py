import io
import sys
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest

from asgi_ratelimit import Caller, WSGIRateLimitMiddleware, add_cost, set_cost
from tests.support.sites import PEER, WsgiSite

TEXT = [("Content-Type", "text/plain")]
ONE_AT_A_TIME = [{"concurrent": 1}, {"rate": "100/hour", "refundable": True}]


class Server:
    def __init__(self, app, limiter):
        self.app = WSGIRateLimitMiddleware(app, limiter=limiter)
        self.starts, self.written = [], []

    def call(self, checked=True):
        environ = {"REMOTE_ADDR": PEER, "QUERY_STRING": "", "wsgi.file_wrapper": FileWrapper}
        setup_testing_defaults(environ)
        return (validator(self.app) if checked else self.app)(environ, self.start_response)

    def start_response(self, status, headers, exc_info=None):
        self.starts.append((int(status[:3]), dict(headers), exc_info))
        return self.written.append

    def status(self):
        body = self.call()
        list(body)
        body.close()
        return self.starts[-1][0]


def test_a_stream_passes_chunk_by_chunk_with_a_late_start(store):
    made = []

    def app(environ, start_response):
        start_response("200 OK", TEXT)
        for n in range(10):
            made.append(n)
            yield b"%d" % n

    server = Server(app, store.limiter("9/hour"))
    body = server.call()
    assert [(chunk, len(made)) for chunk in body] == [(b"%d" % n, n + 1) for n in range(10)]
    body.close()
    assert [headers["X-RateLimit-Remaining"] for _, headers, _ in server.starts] == ["8"]


def test_a_dropped_stream_returns_its_slot_and_is_settled(store):
    def app(environ, start_response):
        start_response("200 OK", TEXT)
        try:
            yield from (b"a", b"b")
        finally:
            set_cost(30)

    server = Server(app, store.limiter(ONE_AT_A_TIME))
    stream = server.call()
    next(stream)
    assert server.status() == 429
    stream.close()
    assert (server.status(), server.starts[-1][1]["X-RateLimit-Remaining"]) == (200, "69")


def test_write_and_exc_info_pass_through(make):
    def app(environ, start_response):
        start_response("200 OK", TEXT)
        try:
            raise OSError
        except OSError:
            start_response("500 Oops", TEXT, sys.exc_info())(b"written")
        return []

    server = Server(app, make("9/hour"))
    assert (server.status(), server.written) == (500, [b"written"])
    assert server.starts[1][2][0] is OSError
    assert server.starts[1][1]["X-RateLimit-Remaining"] == "8"


@pytest.mark.parametrize("plan", ["9/hour", ONE_AT_A_TIME])
def test_a_file_wrapper_reaches_the_server_and_its_close_returns_the_slot(make, plan):
    files = []

    def app(environ, start_response):
        start_response("200 OK", TEXT)
        files.append(io.BytesIO(b"file"))
        return environ["wsgi.file_wrapper"](files[-1])

    server = Server(app, make(plan))
    body = server.call(checked=False)
    assert type(body) is FileWrapper
    assert server.status() == (200 if plan == "9/hour" else 429)
    body.close()
    assert (files[0].closed, server.status()) == (True, 200)


@pytest.mark.parametrize("started", [False, True])
def test_a_refusal_raised_before_the_first_chunk_is_a_429(make, started):
    def app(environ, start_response):
        if started:
            start_response("200 OK", TEXT)
        limiter.acquire("default", "a", 10)
        yield b"never"

    server = Server(app, limiter := make("9/hour"))
    assert server.status() == 429
    assert (server.starts[-1][2] is not None) == started


def test_no_path_info(make):
    server = Server(lambda environ, start: start("200 OK", TEXT) and [b"ok"], make("9/hour"))
    assert server.app({"REQUEST_METHOD": "GET"}, server.start_response) == [b"ok"]


def test_flasks_test_client_settles_without_closing_its_responses(make):
    app = WsgiSite(limiter := make(ONE_AT_A_TIME)).route("/x", handler=lambda: add_cost(9) or 200)
    client = app.app.test_client()
    assert [client.get("/x").status_code for _ in range(2)] == [200, 200]
    assert limiter.peek("default", Caller.from_ip("127.0.0.1")).remaining == 80


def test_a_refusal_beats_flasks_catch_all_handler(store):
    limiter = store.limiter("9/hour")
    app = WsgiSite(limiter).route("/x", handler=lambda: limiter.acquire("default", "a", 10))
    app.app.register_error_handler(Exception, lambda error: ("sorry", 500))
    assert app.get("/x").status == 429


def test_only_flasks_automatic_options_makes_a_preflight_free(make):
    app = WsgiSite(make("0/hour"))
    app.app.add_url_rule("/own", "own", lambda: flask.Response(), methods=["OPTIONS"])
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "GET"}
    statuses = [app.request("OPTIONS", path, preflight).status for path in ("/", "/own", "/none")]
    assert (statuses, app.request("OPTIONS", "/").status) == ([200, 429, 429], 429)
