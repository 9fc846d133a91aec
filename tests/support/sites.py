"""One small app, as FastAPI and as Flask, so that one test covers ASGI and WSGI."""

import inspect
import json
import re
from typing import NamedTuple

import fastapi
import flask
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.testclient import TestClient

from asgi_ratelimit import RateLimitMiddleware, WSGIRateLimitMiddleware

PEER = "198.51.100.7"
METHODS = ["GET", "HEAD", "POST", "DELETE"]


class Answer(NamedTuple):
    status: int
    headers: Headers
    text: str

    def json(self):
        return json.loads(self.text)

    @property
    def remaining(self):
        return int(self.headers["x-ratelimit-remaining"])


class Site:
    """Serves `/`. A handler takes nothing and returns a status or a generator of text."""

    def __init__(self, limiter):
        self.limiter = limiter
        self.app = self._build(limiter)
        self.route("/")

    def route(self, path, *marks, handler=lambda: 200):
        view = self._view(handler)
        for mark in marks:
            view = mark(view)
        self._add(path, view)
        return self

    def get(self, path="/", headers=None, **options):
        return self.request("GET", path, headers, **options)

    def post(self, path="/", headers=None, **options):
        return self.request("POST", path, headers, **options)

    def statuses(self, count, path="/", headers=None, **options):
        return [self.get(path, headers, **options).status for _ in range(count)]

    def request(self, method, path, headers=None, *, peer=PEER, root="", user=None):
        pairs = list(headers.items()) if isinstance(headers, dict) else headers or []
        status, lines, text = self._send(method, path, pairs, peer, root, user)
        raw = [(name.lower().encode(), value.encode()) for name, value in lines]
        return Answer(status, Headers(raw=raw), text)


class AsgiSite(Site):
    protocol = "asgi"

    def _build(self, limiter):
        app = fastapi.FastAPI()
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
        return app

    def _view(self, handler):
        def view():
            result = handler()
            if inspect.isgenerator(result):
                return StreamingResponse(result)
            return PlainTextResponse("ok", result)

        return view

    def _add(self, path, view):
        self.app.add_api_route(path, view, methods=METHODS)

    def _send(self, method, path, headers, peer, root, user):
        async def server(scope, receive, send):
            lines = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]
            scope |= {"client": peer and (peer, 4000), "root_path": root, "headers": lines}
            if user:
                scope["user"] = type("User", (), {"is_authenticated": True, "username": user})()
            await self.app(scope, receive, send)

        client = TestClient(server, raise_server_exceptions=False, follow_redirects=False)
        response = client.request(method, f"http://site{root}{path}")
        return response.status_code, response.headers.multi_items(), response.text


class WsgiSite(Site):
    protocol = "wsgi"

    def _build(self, limiter):
        app = flask.Flask(__name__)
        app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter=limiter)
        return app

    def _view(self, handler):
        def view(**parameters):
            result = handler()
            return flask.Response(result) if inspect.isgenerator(result) else ("ok", result)

        return view

    def _add(self, path, view):
        rule = re.sub(r"{(\w+)}", r"<\1>", re.sub(r"{(\w+):(\w+)}", r"<\2:\1>", path))
        self.app.add_url_rule(rule, path, view, methods=METHODS)

    def _send(self, method, path, headers, peer, root, user):
        environ = {"REMOTE_ADDR": peer or "", "SCRIPT_NAME": root, "REMOTE_USER": user or ""}
        if path.startswith("//"):
            environ["PATH_INFO"], path = path, "/"
        client = self.app.test_client(use_cookies=False)
        cookies = [value for name, value in headers if name.lower() == "cookie"]
        plain = self.app.wsgi_app
        if cookies:  # the test client drops the header
            self.app.wsgi_app = lambda env, start: plain(env | {"HTTP_COOKIE": cookies[0]}, start)
        try:
            with client.open(
                path, method=method, headers=headers, environ_overrides=environ
            ) as got:
                return got.status_code, list(got.headers), got.text
        finally:
            self.app.wsgi_app = plain


SITES = {"asgi": AsgiSite, "wsgi": WsgiSite}
