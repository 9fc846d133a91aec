"""A mark that no route of a limited app serves is one warning, which names it."""

import functools
import subprocess
import sys

import pytest
import strawberry
from fastapi import APIRouter, FastAPI
from starlette.testclient import TestClient
from strawberry.fastapi import GraphQLRouter

from asgi_ratelimit import RateLimitMiddleware, cost, exempt, limit
from tests.support.asgi_calls import ok
from tests.support.sites import SITES

PROGRAM = """
from fastapi import FastAPI
from asgi_ratelimit import Limiter, RateLimitMiddleware, limit

app = FastAPI()
app.add_middleware(RateLimitMiddleware, limiter=Limiter("9/hour"))

@limit("1/hour")
def send_email(): ...
"""


@pytest.fixture
def warnings(logged, request):
    """Those about what the running test has defined."""
    return lambda: logged(f" on {__name__}.{request.node.originalname}.")


@pytest.mark.parametrize("mark", [limit("1/hour"), cost(2), exempt])
def test_a_function_that_an_endpoint_calls(site, make, warnings, mark):
    @mark
    def send_email():
        return 200

    app = site(make("9/hour")).route("/a", handler=lambda: send_email())
    app.limiter.validate(app.app)
    assert app.statuses(2, "/a") == [200, 200]
    assert site(make("9/hour")).get().status == 200
    [warning] = warnings()
    assert "send_email has no effect" in warning and "limiter.check or limiter.acquire" in warning
    assert "@limiter.throttle, or call charge" in warning


def test_graphql_resolvers_do_not_fail_start_up(make, logged, warnings):
    @strawberry.type
    class Query:
        @strawberry.field
        @limit("1/hour")
        def below(self) -> int:
            return 1

        @limit("1/hour")
        @strawberry.field
        def above(self) -> int:
            return 2

    app = FastAPI()
    app.include_router(GraphQLRouter(strawberry.Schema(Query)), prefix="/graphql")
    with TestClient(RateLimitMiddleware(app, make("9/hour"))) as client:
        [warning] = warnings()
        assert "@limit on" in warning and "Query.below" in warning
        assert len(logged("@limit on above (a strawberry")) == 1
        assert client.post("/graphql", json={"query": "{ below }"}).status_code == 200


def test_a_router_that_is_never_included_and_an_app_that_is_not_limited(site, make, warnings):
    router, unlimited = APIRouter(), FastAPI()

    @router.get("/a")
    @cost(2)
    def forgotten(): ...

    @unlimited.get("/a")
    @cost(2)
    def unguarded(): ...

    site(make("9/hour")).get()
    assert ["forgotten" in each for each in warnings()] == [True, False]


def test_a_mark_made_after_start_up(site, make, warnings):
    app = site(make("9/hour"))
    app.get()

    @limit("1/hour")
    def imported_late(): ...

    app.statuses(2)
    assert len(warnings()) == 1


def test_a_mark_made_in_each_request(site, make, warnings):
    def handler():
        return limit("1/hour")(lambda: 200)()

    assert site(make("9/hour")).route("/a", handler=handler).statuses(4, "/a") == [200] * 4
    assert len(warnings()) == 1


def test_a_mark_put_on_an_endpoint_that_is_already_served(site, make, warnings):
    views = []
    app = site(make("9/hour")).route("/a", lambda view: views.append(view) or view)
    app.get("/a")
    limit("1/hour")(*views)
    assert app.statuses(2, "/a") == [200, 429]


def test_several_apps_draw_no_warning_whichever_starts_first(site, make, warnings):
    def shared():
        return "ok"

    def marked(view):
        return limit("1/hour")(functools.wraps(shared)(lambda: "ok"))

    first = site(make("9/hour")).route("/a", lambda view: shared)
    others = [kind(make("9/hour")).route("/a", marked) for kind in SITES.values()]
    first.limiter.validate(first.app)
    assert first.statuses(2, "/a") == [200, 200]
    assert [each.statuses(2, "/a") for each in others] == [[200, 429]] * 2
    assert not warnings()


def test_a_base_class_is_served_through_its_subclasses(make, warnings):
    @cost(2)
    class Base:
        async def __call__(self, scope, receive, send):
            await ok(scope, receive, send)

    @limit("1/hour")
    class Child(Base):
        pass

    app = FastAPI()
    app.add_route("/a", Child())
    client = TestClient(RateLimitMiddleware(app, make("9/hour")))
    assert [client.get("/a").status_code for _ in range(2)] == [200, 429]
    assert not warnings()


def run(folder, source, *arguments):
    (folder / "program.py").write_text(source)
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_warns_and_strict_fails(tmp_path):
    routes = ("-m", "asgi_ratelimit.cli", "routes", "program:app", "--app-dir", tmp_path)
    lenient, strict = (run(tmp_path, PROGRAM, *routes, *more) for more in ([], ["--strict"]))
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert strict.stdout.count("warning: @limit on program.send_email has no effect") == 1


def test_an_app_whose_routes_cannot_be_read_says_nothing_of_another_apps_marks(tmp_path):
    source = PROGRAM + (
        "app.get('/')(send_email)\n"
        "from starlette.responses import Response\n"
        "from starlette.testclient import TestClient\n"
        "print(TestClient(RateLimitMiddleware(Response(), Limiter('9/hour'))).get('/').status_code)"
    )
    result = run(tmp_path, source, "-W", "ignore", tmp_path / "program.py")
    assert (result.stdout, result.stderr) == ("200\n", "")


def test_a_stray_mark_is_found_without_a_scan_of_the_heap(tmp_path):
    program = """
import gc
from fastapi import FastAPI
from starlette.testclient import TestClient
from asgi_ratelimit import Limiter, RateLimitMiddleware, limit

@limit("1/hour")
def stray(): ...

apps = [FastAPI(), FastAPI()]
for app in apps:
    app.get("/")(limit("1/hour")(lambda: "ok"))
    app.add_middleware(RateLimitMiddleware, limiter=Limiter("9/hour"))
gc.freeze()
gc.get_objects = gc.get_referrers = None
with TestClient(apps[0]) as client:
    print(client.get("/").status_code)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    [warning] = done.stderr.splitlines()
    assert done.stdout == "200\n" and "stray has no effect" in warning
