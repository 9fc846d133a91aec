"""The URLconf and authentication of the Django tests. Import it once settings are configured."""

import threading
import types

from django.conf import settings
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import include, path, re_path
from django.utils.asyncio import async_unsafe
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject
from django.views import View
from django.views.decorators.csrf import csrf_exempt
from rest_framework import routers, viewsets
from rest_framework.decorators import action, api_view
from rest_framework.response import Response
from rest_framework.views import APIView

from asgi_ratelimit import add_cost, cost, current_decision, exempt, limit


class Authenticate(MiddlewareMixin):
    """Like Django's own: a lazy user, whose loading may not happen on an event loop."""

    def process_request(self, request):
        name = request.COOKIES.get("user")
        load = lambda: types.SimpleNamespace(is_authenticated=bool(name), pk=name)  # noqa: E731
        request.user = SimpleLazyObject(async_unsafe(load) if name else load)


class NotModified(MiddlewareMixin):
    """Like ConditionalGetMiddleware, it drops a response without closing it."""

    def process_response(self, request, response):
        return HttpResponse(status=304) if response.streaming else response


def plain(request, **parameters):
    return HttpResponse("ok")


@csrf_exempt
@cost(2)
def function(request):
    return HttpResponse()


@cost(3)
async def coroutine(request):
    add_cost(10)
    return HttpResponse()


@method_decorator(cost(4), name="dispatch")
class Page(View):
    @cost(5)
    def get(self, request):
        return HttpResponse()

    def post(self, request):
        return HttpResponse()


@api_view(["GET"])
@cost(6)
def api_function(request):
    return Response()


@cost(7)
class Api(APIView):
    def get(self, request):
        return Response()


class Notes(viewsets.ViewSet):
    @cost(8)
    def list(self, request):
        return Response()

    @action(detail=True)
    @cost(9)
    def export(self, request, pk):
        return Response()


def stream(request):
    def chunks():
        try:
            yield from "ab"
        finally:
            add_cost(10)

    async def async_chunks():
        yield "ab"
        add_cost(10)

    return StreamingHttpResponse(async_chunks() if hasattr(request, "scope") else chunks())


def decided(request):
    response = HttpResponse()
    response["Used"] = ",".join(str(each.used) for each in current_decision().limits)
    return response


def login(request):
    with settings.RATELIMIT_LIMITER.attempt("login", "ann"):
        return HttpResponse("wrong password")


@api_view(["GET"])
def api_login(request):
    return login(request)


router = routers.SimpleRouter()
router.register("notes", Notes, basename="notes")

urlpatterns = [
    path("", plain),
    path("function", function),
    path("coroutine", coroutine),
    path("page", Page.as_view()),
    path("health", exempt(lambda request: HttpResponse())),
    path("stream", stream),
    path("decided", decided),
    path("thread", lambda request: HttpResponse(threading.current_thread().name)),
    path("login", login),
    re_path(r"^users/(?P<id>\d+)$", limit("each")(lambda request, id: HttpResponse())),
    path("api/function", api_function),
    path("api/class", Api.as_view()),
    path("api/login", api_login),
    path("api/", include(router.urls)),
]
