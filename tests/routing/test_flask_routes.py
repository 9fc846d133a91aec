import functools

import flask
import flask_restful
import pytest
from flask.views import MethodView
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import BaseConverter

from asgi_ratelimit import ConfigError, WSGIRateLimitMiddleware, cost, exempt, limit


def charged(app, path, method="GET", **options):
    client = app.test_client()
    before = int(client.get("/no/such/route").headers["x-ratelimit-remaining"])
    answer = client.open(path, method=method, **options)
    return before - int(answer.headers.get("x-ratelimit-remaining", before))


@pytest.fixture
def app(make):
    app = flask.Flask(__name__, subdomain_matching=False)
    app.wsgi_app = WSGIRateLimitMiddleware(ProxyFix(app.wsgi_app), limiter=make("100/hour"))
    return app


def test_nested_blueprints(app):
    outer, inner = flask.Blueprint("outer", __name__), flask.Blueprint("inner", __name__)
    inner.post("/<int:id>/export/")(cost(20)(lambda id: "ok"))
    outer.register_blueprint(inner, url_prefix="/reports")
    app.register_blueprint(outer, url_prefix="/v1")
    path = "/v1/reports/7/export/"
    assert charged(app, path, "POST") == 20
    assert charged(app, "/", "POST", environ_overrides={"PATH_INFO": "/" + path}) == 20
    # A redirect, a wrong method and the automatic OPTIONS never reach the view.
    assert [charged(app, *each) for each in ((path[:-1], "POST"), (path,), (path, "OPTIONS"))] == [
        1
    ] * 3
    with pytest.raises(ConfigError, match="not on a Blueprint"):
        exempt(outer)


def test_class_based_views(app):
    class Item(MethodView):
        decorators = (cost(2),)

        @cost(3)
        def get(self):
            return "ok"

        def post(self):
            return "ok"

    app.add_url_rule("/item", view_func=Item.as_view("item"))
    assert [charged(app, "/item", verb) for verb in ("GET", "HEAD", "POST")] == [3, 3, 2]


def test_subdomains(make):
    app = flask.Flask(__name__, subdomain_matching=True)
    app.config["SERVER_NAME"] = "site.example"
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter=make("100/hour"))
    app.get("/x", subdomain="admin", endpoint="admin")(cost(2)(lambda: "ok"))
    app.get("/x", endpoint="public")(cost(3)(lambda: "ok"))
    assert (charged(app, "/x", subdomain="admin"), charged(app, "/x")) == (2, 3)


def test_apps_behind_a_dispatcher(make):
    app, other = flask.Flask(__name__), flask.Flask(__name__)
    app.get("/x")(cost(2)(lambda: "ok"))
    other.get("/x")(cost(3)(lambda: "ok"))
    dispatcher = DispatcherMiddleware(app.wsgi_app, {"/other": other})
    app.wsgi_app = WSGIRateLimitMiddleware(dispatcher, limiter=make("100/hour"))
    assert (charged(app, "/x"), charged(app, "/other/x")) == (2, 3)


def statuses(app, *paths, method="GET"):
    return [app.test_client().open(path, method=method).status_code for path in paths]


def wrapping(view):
    return functools.wraps(view)(lambda: view())


def hiding(view):
    return lambda: view()


def guarded(view):
    return limit("1/hour")(wrapping(view))


class Resource(flask_restful.Resource):
    def get(self):
        return "ok"

    def post(self):
        return "ok"


@pytest.mark.parametrize(
    ("decorators", "posts"),
    [
        (lambda: [limit("1/hour")], [200, 429]),
        (lambda: [wrapping, limit("1/hour"), cost(2)], [200, 429]),
        (lambda: [hiding, limit("1/hour"), hiding], [200, 429]),
        (lambda: [guarded], [200, 429]),
        (lambda: {"get": [limit("1/hour")], "post": [exempt]}, [200, 200]),
    ],
)
def test_flask_restful_method_decorators(app, logged, decorators, posts):
    class Report(Resource):
        method_decorators = decorators()

    flask_restful.Api(app).add_resource(Report, "/report")
    assert statuses(app, "/report", "/report") == [200, 429]
    assert statuses(app, "/report", method="HEAD") == [429]
    assert statuses(app, "/report", "/report", method="POST") == posts
    assert not logged(f" on {__name__}")


def test_method_decorators_that_cannot_be_read_beforehand_are_reported(app, logged):
    class Report(Resource):
        def __init__(self):
            self.method_decorators = [limit("7/week")]

    flask_restful.Api(app).add_resource(Report, "/report")
    assert statuses(app, "/report", "/report", "/report") == [200] * 3
    assert len(logged("Resource.get has no effect")) == 1


def test_method_decorators_without_the_middleware_do_no_harm():
    class Report(Resource):
        method_decorators = (limit("8/week"),)

    app = flask.Flask(__name__)
    flask_restful.Api(app).add_resource(Report, "/report")
    assert statuses(app, "/report") == [200]


def test_a_handler_that_a_subclass_switches_off(app):
    class Page(MethodView):
        @cost(3)
        def get(self):
            return "ok"

        def post(self):
            return "ok"

    class ReadOnly(Page):
        methods, post = ("GET",), None

    app.add_url_rule("/page", view_func=ReadOnly.as_view("page"))
    assert charged(app, "/page") == 3


def test_a_rate_in_a_class_is_one_budget_and_one_on_each_view_function_is_its_own(app):
    class Page(MethodView):
        def get(self):
            return "ok"

    class Limited(Page):
        decorators = (limit("1/hour"),)

    for name in "ab":
        app.add_url_rule(f"/{name}", view_func=limit("1/hour")(Page.as_view(name)))
    for name in "cd":
        app.add_url_rule(f"/{name}", view_func=Limited.as_view(name))
    assert statuses(app, "/a", "/b", "/a", "/b", "/c", "/d") == [200, 200, 429, 429, 200, 429]


def test_a_converter_that_needs_the_apps_context(app):
    class Configured(BaseConverter):
        def to_python(self, value):
            return flask.current_app.config[value]

    app.url_map.converters["setting"] = Configured
    app.get("/<setting:value>")(cost(5)(lambda value: "ok"))
    assert (charged(app, "/DEBUG"), charged(app, "/DEBUG", "OPTIONS")) == (5, 1)


def test_a_websocket_rule(app):
    app.add_url_rule("/feed", "feed", cost(5)(lambda: "ok"), websocket=True)
    assert charged(app, "/feed", headers={"Connection": "Upgrade", "Upgrade": "websocket"}) == 5
