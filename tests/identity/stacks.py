"""One view behind each of the four adapters, called with exactly the bytes that a client sent."""

import asyncio
import contextlib
import io
import types

import django
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import re_path
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from asgi_ratelimit import RateLimitMiddleware, WSGIRateLimitMiddleware
from tests.support.asgi_calls import scope_for
from tests.support.sites import PEER

STACKS = ["asgi", "wsgi", "django-asgi", "django-wsgi"]


class Stack:
    """`view(path)` is called for every request that passes."""

    def __init__(self, kind, limiter, exits, view=lambda path: None):
        self.is_asgi = kind.endswith("asgi")
        self.limiter = limiter

        async def asgi(scope, receive, send):
            await run_in_threadpool(view, scope["path"])
            await Response()(scope, receive, send)

        def wsgi(environ, start_response):
            view(environ["PATH_INFO"])
            start_response("200 OK", [])
            return [b""]

        if kind == "asgi":
            self.app = RateLimitMiddleware(asgi, limiter)
        elif kind == "wsgi":
            self.app = WSGIRateLimitMiddleware(wsgi, limiter)
        else:
            exits.enter_context(_django_project(limiter, view, self.is_asgi))
            self.app = ASGIHandler() if self.is_asgi else WSGIHandler()

    def get(self, path="/", headers=None, *, peer=PEER, query=b""):
        """The status."""
        lines = [
            (name.lower().encode(), value if isinstance(value, bytes) else value.encode())
            for name, value in (headers or {}).items()
        ]
        if self.is_asgi:
            scope = scope_for(path, peer=peer, query_string=query) | {"headers": lines}
            return asyncio.run(self._call_asgi(scope))
        environ = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": path,
            "QUERY_STRING": query.decode("latin-1"),
            "REMOTE_ADDR": peer,
            "SERVER_NAME": "site",
            "SERVER_PORT": "80",
            "wsgi.input": io.BytesIO(),
            "wsgi.url_scheme": "http",
            "wsgi.version": (1, 0),
        }
        for name, value in lines:
            environ["HTTP_" + name.decode().upper().replace("-", "_")] = value.decode("latin-1")
        statuses = []
        list(self.app(environ, lambda status, headers: statuses.append(status)))
        return int(statuses[0][:3])

    async def _call_asgi(self, scope):
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request"})
        await self.app(scope, incoming.get, sent.put)
        return sent.get_nowait()["status"]


@contextlib.contextmanager
def _django_project(limiter, view, is_asgi):
    if not settings.configured:
        settings.configure(SECRET_KEY="only for tests")
        django.setup(set_prefix=False)

    async def async_view(request):
        await run_in_threadpool(view, request.path)
        return HttpResponse()

    def sync_view(request):
        view(request.path)
        return HttpResponse()

    urls = types.ModuleType("urls")
    urls.urlpatterns = [re_path("", async_view if is_asgi else sync_view)]
    with override_settings(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=urls,
        MIDDLEWARE=["asgi_ratelimit.django.RateLimitMiddleware"],
        RATELIMIT_LIMITER=limiter,
    ):
        yield
