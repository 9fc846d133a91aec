import pytest
import quart
from quart.views import MethodView
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from asgi_ratelimit import RateLimitMiddleware, cost, limit
from tests.support.asgi_calls import Call

POLICY = {
    "plans": {"p": "100/hour"},
    "limits": {"once": "1/hour"},
    "routes": [{"match": "/ruled", "limits": ["once"]}],
}


def view(*marks):
    async def answer(**parameters):
        return "ok"

    for mark in marks:
        mark(answer)
    return answer


def around_the_app(app, limiter):
    return RateLimitMiddleware(app, limiter)


def around_asgi_app(app, limiter):
    app.asgi_app = RateLimitMiddleware(app.asgi_app, limiter)
    return app


def around_a_mount(app, limiter):
    return RateLimitMiddleware(Starlette(routes=[Mount("", app)]), limiter)


@pytest.fixture(params=[around_the_app, around_asgi_app, around_a_mount])
def limited(request, make):
    return lambda app: TestClient(request.param(app, make("100/hour")))


def left(response):
    assert response.status_code == 200
    return int(response.headers["x-ratelimit-remaining"])


def test_an_inline_limit(limited):
    app = quart.Quart(__name__)
    app.get("/a")(view(limit("1/hour")))
    client = limited(app)
    assert [client.get("/a").status_code for _ in range(2)] == [200, 429]


def test_blueprints_classes_and_websockets(limited):
    app, blueprint = quart.Quart(__name__), quart.Blueprint("reports", __name__)
    blueprint.get("/<int:id>")(view(cost(2)))
    app.register_blueprint(blueprint, url_prefix="/reports")

    class Item(MethodView):
        post = view(cost(3))

        async def dispatch_request(self):
            return "ok"

    app.add_url_rule("/item", view_func=Item.as_view("item"))

    @app.websocket("/reports/<int:id>")
    @cost(20)
    async def feed(id):
        await quart.websocket.accept()

    client = limited(app)
    assert (left(client.get("/reports/7")), left(client.post("/item"))) == (98, 95)
    with client.websocket_connect("/reports/7") as session:
        assert (b"x-ratelimit-remaining", b"75") in session.extra_headers


def test_subdomains(limited):
    app = quart.Quart(__name__, subdomain_matching=True)
    app.config["SERVER_NAME"] = "site.example"
    app.get("/x", subdomain="admin", endpoint="admin")(view(cost(2)))
    app.get("/x", endpoint="public")(view(cost(3)))
    client = limited(app)
    hosts = ("admin.site.example", "site.example")
    assert [left(client.get(f"http://{host}/x")) for host in hosts] == [98, 95]


@pytest.mark.parametrize("name", ["ruled", "marked"])
@pytest.mark.parametrize(
    ("spelling", "root"), [("http://site/{}", ""), ("/api{}", "/api"), ("//{}", "")]
)
async def test_other_spellings_that_quart_serves(make, name, spelling, root):
    app = quart.Quart(__name__)
    app.get("/ruled", endpoint="ruled")(view())
    app.get("/marked")(view(limit("1/hour")))
    app = RateLimitMiddleware(app, make(POLICY))
    assert await Call(app, spelling.format(name), {"host": "site"}, root_path=root) == 200
    assert await Call(app, f"/{name}", {"host": "site"}) == 429
