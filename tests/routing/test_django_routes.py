"""Django's ways of serving one route under several paths, and django-ninja."""

import asyncio
import json
import sys
import types

import django
import pytest
import werkzeug.test
from django.conf import settings
from django.conf.urls.i18n import i18n_patterns
from django.core.checks import run_checks
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import AsyncClient, override_settings
from django.urls import clear_url_caches, include, path, re_path
from django.utils import translation
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django.views.decorators.csrf import csrf_exempt

from asgi_ratelimit import ConfigError, WSGIRateLimitMiddleware, cost, limit
from asgi_ratelimit.cli import main

OURS = "asgi_ratelimit.django.RateLimitMiddleware"
COMMON = "django.middleware.common.CommonMiddleware"
LOCALE = "django.middleware.locale.LocaleMiddleware"


@pytest.fixture(autouse=True)
def urls(monkeypatch):
    """An empty URLconf for the test to fill."""
    if not settings.configured:
        settings.configure(SECRET_KEY="only for tests")
        django.setup(set_prefix=False)
    module = types.ModuleType("site_urls")
    monkeypatch.setitem(sys.modules, "site_urls", module)
    with override_settings(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF="site_urls",
        MIDDLEWARE=[OURS],
        LANGUAGE_CODE="en",
        REST_FRAMEWORK={"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []},
    ):
        yield module
    translation.deactivate()


def client_for(how, limiter, before=(), after=()):
    """Gives a function from requests, such as "/a" or "POST /a", to their statuses."""
    settings.RATELIMIT_LIMITER = limiter
    settings.MIDDLEWARE = [*before, *([] if how == "wrapped" else [OURS]), *after]
    handler, async_client = WSGIHandler(), AsyncClient()
    client = werkzeug.test.Client(
        WSGIRateLimitMiddleware(handler, limiter) if how == "wrapped" else handler
    )

    def status(request):
        method, _, url = request.rpartition(" ")
        if how == "async":
            return asyncio.run(async_client.generic(method or "GET", url)).status_code
        return client.open(url, method=method or "GET").status_code

    return lambda *requests: [status(each) for each in requests]


ANY_SETUP = pytest.mark.parametrize("how", ["sync", "async", "wrapped"])
AS_MIDDLEWARE = pytest.mark.parametrize("how", ["sync", "async"])


def ruled(*rules):
    limits = {"once": "1/hour", "each": {"rate": "1/hour", "per": "path:id"}}
    rules = [{"match": x, "limits": ["once"]} if isinstance(x, str) else x for x in rules]
    return {"plans": {"p": "100/hour"}, "limits": limits, "routes": rules}


def plain(request, *arguments, **parameters):
    return HttpResponse()


class Page(View):
    def get(self, request):
        return HttpResponse()


def exports(**options):
    from rest_framework import routers, viewsets
    from rest_framework.response import Response

    class Exports(viewsets.ViewSet):
        def list(self, request, format=None):
            return Response()

        def retrieve(self, request, pk, format=None):
            return Response()

    router = routers.DefaultRouter(**options)
    router.register("exports", Exports, basename="exports")
    return router.urls


@ANY_SETUP
@pytest.mark.parametrize("options", [{}, {"use_regex_path": False}])
@pytest.mark.parametrize("other", ["/v1/exports.json", "/v1/exports.json/"])
def test_a_format_suffix_is_the_same_route(urls, make, how, options, other):
    urls.urlpatterns = [path("v1/", include(exports(**options)))]
    call = client_for(how, make(ruled("/v1/exports", {"match": "/{rest:path}", "cost": 2})))
    assert call(other, "/v1/exports/", other) == [200, 429, 429]


@ANY_SETUP
@pytest.mark.parametrize("match", ["/exports/{id}", "/exports/{id:int}"])
def test_a_format_suffix_is_no_part_of_a_parameter(urls, make, how, match):
    urls.urlpatterns = exports()
    call = client_for(how, make(ruled({"match": match, "limits": ["each"]})))
    assert call("/exports/1/", "/exports/1.json", "/exports/2.json") == [200, 429, 200]


@ANY_SETUP
def test_a_dot_that_is_no_format_suffix(urls, make, how):
    urls.urlpatterns = [path("exports.zip", plain), *exports()]
    assert client_for(how, make(ruled("/exports")))("/exports/", "/exports.zip") == [200, 200]


def test_a_rule_may_name_one_format(urls, make):
    urls.urlpatterns = exports()
    limiter = make(ruled({"match": "/exports", "exempt": True}, "/exports.json"))
    call = client_for("sync", limiter)
    limiter.validate(WSGIHandler())
    assert call("/exports/", "/exports/", "/exports.json", "/exports.json") == [200, 200, 200, 429]
    with pytest.raises(ConfigError, match="'/exprots' matches no route"):
        make(ruled("/exprots")).validate(WSGIHandler())


def test_the_command_lists_each_route_once(urls, make, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    urls.urlpatterns = [
        *exports(),
        re_path(r"^robots\.txt$", plain),
        re_path(r"^media/(?P<name>.*)$", plain),
        *i18n_patterns(path("about/", plain)),
    ]
    settings.RATELIMIT_LIMITER, urls.app = make("9/hour"), WSGIHandler
    assert main(["routes", "site_urls:app", "--factory"]) == 0
    listed = [word for word in capsys.readouterr().out.split() if word.startswith("/")]
    assert listed == [
        *("/exports/", "/exports/{pk}/", "/"),
        *("/robots.txt", "/media/{name:path}", "/about/"),
    ]


@ANY_SETUP
@pytest.mark.parametrize("match", ["/exports", "/{language}/exports"])
def test_a_language_prefix_is_the_same_route(urls, make, how, match):
    urls.urlpatterns = i18n_patterns(*exports())
    limiter = make(ruled(match))
    call = client_for(how, limiter, before=[LOCALE, COMMON])
    limiter.validate(WSGIHandler())
    assert call("/exports/", "/fr/exports", "/fr/exports/", "/de/exports/") == [302, 301, 200, 429]


@ANY_SETUP
def test_a_language_prefix_with_a_format_suffix(urls, make, how):
    urls.urlpatterns = i18n_patterns(*exports(), prefix_default_language=False)
    call = client_for(how, make(ruled("/exports")), before=[LOCALE])
    assert call("/fr/exports.json", "/exports/", "/de/exports/") == [200, 429, 429]


@ANY_SETUP
@pytest.mark.parametrize(("regex", "other"), [("^reset/", "/reset/x"), ("reset/", "/x/reset/")])
def test_a_regular_expression_without_an_anchor(urls, make, how, regex, other):
    urls.urlpatterns = [re_path(regex, plain)]
    assert client_for(how, make(ruled("/reset")))(other, "/reset/") == [200, 429]


def test_the_paths_of_a_catch_all_are_not_the_home_page(urls, make):
    urls.urlpatterns = [re_path("", plain)]
    assert client_for("sync", make(ruled("/")))("/", "/a", "/") == [200, 200, 429]


@ANY_SETUP
@pytest.mark.parametrize("place", ["before", "after"])
def test_the_redirect_that_appends_a_slash(urls, make, how, place):
    urls.urlpatterns = [path("reset/", plain)]
    call = client_for(how, make(ruled("/reset")), **{place: [COMMON]})
    assert call("/reset", "/reset/", "/reset/") == [301, 200, 429]


def adding_a_slash_to_reset(get_response):
    def middleware(request):
        if request.path_info == "/reset":
            request.path_info += "/"
        return get_response(request)

    return middleware


@ANY_SETUP
@pytest.mark.parametrize(
    ("name", "expected"), [("reset", [200, 429, 429]), ("other", [301, 200, 429])]
)
def test_middleware_that_may_append_the_slash_itself(urls, make, how, name, expected):
    urls.urlpatterns = [path(f"{name}/", plain)]
    middleware = [f"{__name__}.adding_a_slash_to_reset", COMMON]
    call = client_for(how, make(ruled(f"/{name}")), after=middleware)
    assert call(f"/{name}", f"/{name}/", f"/{name}/") == expected


@AS_MIDDLEWARE
@pytest.mark.parametrize("view", [Page.as_view, lambda: csrf_exempt(plain)])
def test_a_view_marked_at_each_of_two_urls_has_a_budget_for_each(urls, make, how, view):
    once = limit("1/hour")
    urls.urlpatterns = [path(name, once(view())) for name in "ab"]
    assert client_for(how, make("9/hour"))("/a", "/b", "/a", "/b") == [200, 200, 429, 429]


def test_a_marks_budget_is_named_by_its_first_route(urls, make):
    @limit("1/hour")
    class Marked(Page):
        pass

    rates = {"b": "1/hour", "c": "1/day", "d": "2/60 minutes"}
    urls.urlpatterns = [
        path("a", Page.as_view()),
        *(path(name, limit(rate)(Page.as_view())) for name, rate in rates.items()),
        *(path(name, Marked.as_view()) for name in "ef"),
    ]
    names = []
    limiter = make("9/hour", on_decision=lambda _, decision: names.extend(decision.violated))
    client_for("sync", limiter)("/b", "/b", "/c", "/c", "/d", "/d", "/d", "/e", "/f")
    assert names == ["/b", "/b", "/d", "/e"]


@pytest.mark.parametrize("stacked", [True, False])
def test_several_marks_through_method_decorator(urls, make, logged, stacked):
    class Stacked(Page):
        pass

    marks = [limit("1/hour"), cost(5)]
    for each in marks if stacked else [marks]:
        method_decorator(each, name="get")(Stacked)
    urls.urlpatterns = [path("a", Stacked.as_view()), path("b", cost(5)(lambda _: HttpResponse()))]
    assert client_for("sync", make("99/hour"))("/a", "/a") == [200, 429]
    assert client_for("sync", make("9/hour"))("/a", "/b") == [200, 429]
    assert not logged(f" on {__name__}")


@AS_MIDDLEWARE
def test_django_ninja(urls, make, logged, how):
    from ninja import NinjaAPI, Router

    api, router = NinjaAPI(urls_namespace=f"api-{how}"), Router()

    @router.get("/{id}")
    @limit("each")
    def read(request, id: int): ...

    @limit("1/hour")
    @router.post("/{id}")
    async def write(request, id: int): ...

    @router.delete("/{id}")
    def delete(request, id: int): ...

    @api.get("/other")
    @limit("1/hour")
    def other(request): ...

    api.add_router("/items", router)
    urls.urlpatterns = [path("api/", api.urls)]
    call = client_for(how, make(ruled()))
    assert call("/api/items/1", "/api/items/2", "/api/items/1") == [200, 200, 429]
    assert call(*["POST /api/items/1", "DELETE /api/items/1"] * 2) == [200, 200, 429, 200]
    assert call("/api/other", "/api/other") == [200, 429]
    assert not logged(f" on {__name__}")


def test_marks_in_a_project_that_is_only_wrapped_stop_it(urls, make):
    @limit("1/hour")
    def ignored(request):
        return HttpResponse()

    urls.urlpatterns = [path("a", ignored)]
    with pytest.raises(ConfigError, match="the marks on /a would be ignored") as raised:
        client_for("wrapped", make("9/hour"))("/a")
    assert OURS in str(raised.value)


def test_marks_in_a_urlconf_that_a_request_may_name_are_not_reported(
    urls, make, logged, monkeypatch
):
    other = types.ModuleType("tenant_urls")
    other.urlpatterns = [path("a", limit("1/hour")(lambda request: HttpResponse()))]
    monkeypatch.setitem(sys.modules, "tenant_urls", other)
    urls.urlpatterns = [path("a", plain)]
    assert client_for("sync", make("9/hour"))("/a") == [200]
    assert not logged(f" on {__name__}")


class Rewrites(MiddlewareMixin):
    def process_request(self, request):
        request.method, request.path_info = "DELETE", request.path_info.lower()


class OverridesLate(MiddlewareMixin):
    def process_view(self, request, *others):
        request.method = "DELETE"


@AS_MIDDLEWARE
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_request_is_charged_as_other_middleware_has_rewritten_it(urls, make, logged, how, place):
    urls.urlpatterns = [path("thing", plain)]
    urls.Rewrites = Rewrites
    call = client_for(how, make(ruled("DELETE /thing")), **{place: ["site_urls.Rewrites"]})
    assert call("POST /THING", "POST /thing") == [200, 429]
    assert not logged("middleware inside")


@AS_MIDDLEWARE
def test_a_method_changed_after_the_charge_is_charged_late(urls, make, logged, how):
    urls.urlpatterns = [path("thing", plain)]
    urls.OverridesLate = OverridesLate
    call = client_for(how, make(ruled("DELETE /thing")), after=["site_urls.OverridesLate"])
    assert call("POST /thing", "POST /thing") == [200, 429]
    assert len(logged("changes a request's method in its process_view")) == 1


def test_explain_names_the_rule_of_a_format_suffix(urls, make, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    urls.urlpatterns, settings.RATELIMIT_LIMITER = exports(), make("9/hour")
    urls.app = WSGIHandler()
    (policy := tmp_path / "policy.json").write_text(json.dumps(ruled("/exports")))
    main(["explain", str(policy), "GET", "/exports.json", "--app", "site_urls:app", "--json"])
    assert json.loads(capsys.readouterr().out)["rule"] == "routes[0]"


def test_a_bad_mark_fails_the_system_check(urls, make):
    def messages(name):
        urls.urlpatterns = [path("a", limit(name)(lambda request: HttpResponse()))]
        clear_url_caches()
        limiter = make({"limits": {"search": "1/hour"}})
        with override_settings(RATELIMIT_LIMITER=limiter, MIDDLEWARE=[OURS]):
            return [each.msg for each in run_checks() if each.id.startswith("asgi_ratelimit")]

    assert messages("search") == []
    [message] = messages("serach")
    assert "did you mean 'search'" in message
