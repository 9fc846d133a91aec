import flask
import pytest
from flask.views import MethodView
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from asgi_ratelimit import ConfigError, WSGIRateLimitMiddleware, cost, exempt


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
