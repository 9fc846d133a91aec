import itertools
from typing import Annotated

import pytest
from fastapi import APIRouter, Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.security import APIKeyHeader, APIKeyQuery, HTTPBearer
from starlette.responses import StreamingResponse
from starlette.testclient import TestClient

from asgi_ratelimit import (
    Caller,
    ConfigError,
    RateLimitMiddleware,
    add_cost,
    cost,
    exempt,
    limit,
    set_cost,
)
from asgi_ratelimit.fastapi import document_limits, limit_by
from asgi_ratelimit.testing import clear

pytestmark = pytest.mark.fastapi

POLICY = {
    "default_plan": "anonymous",
    "plans": {"anonymous": "1/hour", "pro": {"rate": "10/hour", "refundable": True}},
    "limits": {"search": "5/minute"},
    "identity": {"unknown_limit": "3/minute"},
}
ANN = {"Authorization": "ann"}


def build(limiter, to_caller=lambda user: Caller(user, "pro")):
    app, logins = FastAPI(), []
    if limiter:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)

    def current_user(authorization: Annotated[str, Header()] = ""):
        logins.append(authorization)
        if not authorization:
            raise HTTPException(401)
        return authorization

    router = APIRouter(dependencies=[limit_by(current_user, to_caller)])

    @router.post("/export")
    @cost(4)
    def export(user: Annotated[str, Depends(current_user)], body: dict | None = None):
        return user

    @router.get("/stream")
    def stream():
        set_cost(3)
        return StreamingResponse(iter("ab"))

    app.include_router(router, prefix="/v1")
    app.get("/open")(lambda: "ok")
    return TestClient(app), logins


def test_the_authenticated_caller_is_charged_and_auth_runs_once(store):
    client, logins = build(store.limiter(POLICY))
    answers = [client.post("/v1/export", headers=ANN) for _ in range(3)]
    assert [(a.status_code, a.headers["x-ratelimit-remaining"]) for a in answers] == [
        (200, "6"),
        (200, "2"),
        (429, "2"),
    ]
    assert (answers[2].json()["violated-policies"], logins) == (["pro"], ["ann"] * 3)
    # The address was never charged.
    assert [client.get("/open").status_code for _ in range(2)] == [200, 429]


def test_streams_get_headers_and_are_settled(store):
    client, _ = build(store.limiter(POLICY))
    left = [
        client.get("/v1/stream", headers=ANN).headers["x-ratelimit-remaining"] for _ in range(2)
    ]
    assert left == ["9", "6"]


def test_requests_that_never_reach_it_count_against_unknown_limit(make, clock):
    client, logins = build(make(POLICY))
    malformed = {"content": b"{", "headers": ANN | {"Content-Type": "application/json"}}
    assert client.post("/v1/export", **malformed).status_code == 422
    assert [client.post("/v1/export").status_code for _ in range(4)] == [401, 401, 429, 429]
    assert len(logins) == 2
    clock.advance(int(client.post("/v1/export").headers["retry-after"]))
    assert client.post("/v1/export", headers=ANN).status_code == 200


def test_if_to_caller_fails_the_request_gets_a_503(make, logged):
    client, _ = build(make(POLICY), to_caller=lambda user: user.id)
    answers = [client.get("/v1/stream", headers=ANN) for _ in range(2)]
    assert [(x.status_code, x.headers["retry-after"]) for x in answers] == [(503, "1")] * 2
    assert len(logged("to_caller failed")) == 1


def test_without_the_middleware_it_is_an_error():
    with pytest.raises(ConfigError, match="nothing without RateLimitMiddleware"):
        build(None)[0].post("/v1/export", headers=ANN)


def test_the_schema_gains_costs_and_the_429(make):
    app, router = FastAPI(), APIRouter()
    document_limits(app, make(POLICY | {"routes": [{"match": "/v1/files/{p:path}", "cost": 7}]}))
    router.get("/files/{name:path}", description="A file.")(limit("search")(lambda name: None))
    router.get("/sized")(cost(len)(lambda: None))
    router.get("/health")(exempt(lambda: None))
    app.include_router(router, prefix="/v1")
    schema = TestClient(app).get("/openapi.json").json()
    assert schema == app.openapi()
    file, sized, health = (
        schema["paths"][f"/v1/{p}"]["get"] for p in ("files/{name}", "sized", "health")
    )
    assert file["description"] == "A file.\n\n**Rate-limit cost:** 7. Also limited to 5/minute."
    assert (file["x-ratelimit"]["cost"], sized["x-ratelimit"]["cost"]) == (7, "variable")
    assert "X-RateLimit-Remaining" in file["responses"]["200"]["headers"]
    assert "Retry-After" in file["responses"]["429"]["headers"]
    reference = file["responses"]["429"]["content"]["application/problem+json"]["schema"]["$ref"]
    assert reference.rpartition("/")[2] in schema["components"]["schemas"]
    assert "429" not in health["responses"]


def test_a_cost_added_before_limit_by_adds_to_the_routes(make):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=(limiter := make(POLICY)))
    by_user = limit_by(lambda: add_cost(2), lambda _: Caller("ann", "pro"))
    app.get("/", dependencies=[by_user])(cost(4)(lambda: "ok"))
    TestClient(app).get("/")
    assert limiter.peek("pro", "ann").remaining == 4


def from_header(x_who: Annotated[str, Header()] = ""):
    return x_who


def from_cookie(sid: Annotated[str, Cookie()] = ""):
    return sid


def from_bearer(found: Annotated[object, Depends(HTTPBearer())]):
    return found.credentials


def from_request(request: Request):
    return request.headers.get("x-token") or request.cookies.get("sid")


def guarded(limiter, read, valid):
    def current_user(token: Annotated[str, Depends(read)]):
        if token not in valid:
            raise HTTPException(401)
        return token

    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    app.get("/", dependencies=[limit_by(current_user, lambda x: Caller(x, "pro"))])(lambda: "ok")
    return TestClient(app)


@pytest.mark.parametrize(
    ("read", "name", "value"),
    [
        (from_header, "X-Who", "{}"),
        (from_cookie, "Cookie", "theme=dark; sid={}"),
        (from_bearer, "Authorization", "Bearer {}"),
        (APIKeyHeader(name="X-Pass"), "X-Pass", "{}"),
        (APIKeyQuery(name="k"), "k", "{}"),
        (from_request, "X-Token", "{}"),
        (from_request, "Cookie", "theme=dark; sid={}"),
    ],
)
def test_credentials_that_passed_lately_outlast_a_spent_address(make, read, name, value):
    valid, ids = {"ann", "bob"}, itertools.count()
    client = guarded(make(POLICY), read, valid)

    def statuses(*tokens):
        place = "params" if name == "k" else "headers"
        sent = ({name: value.format(x), "X-Request-ID": str(next(ids))} for x in tokens)
        return [client.get("/", **{place: each}).status_code for each in sent]

    assert statuses("ann", "x", "y", "z", "x") == [200, 401, 401, 401, 429]
    assert statuses("ann", "bob", "w", "ann") == [200, 429, 429, 200]
    valid.remove("ann")
    assert statuses("ann", "ann") == [401, 429]


def test_a_remembered_credential_carries_no_guesses_at_another(make):
    client = guarded(make(POLICY), from_request, {"ann"})
    ann = {"Cookie": "sid=ann", "Authorization": "shared"}
    assert client.get("/", headers=ann).status_code == 200
    guesses = [client.get("/", headers=ann | {"X-Token": str(n)}).status_code for n in range(5)]
    assert guesses == [401, 401, 401, 429, 429]
    assert client.get("/", headers=ann).status_code == 200


@pytest.mark.parametrize("reason", ["an hour", "clear", "newer ones"])
def test_credentials_are_forgotten(make, clock, monkeypatch, reason):
    monkeypatch.setattr("asgi_ratelimit.identity.guesses._MOST_REMEMBERED", 2)
    client = guarded(limiter := make(POLICY), from_header, {"ann", "bob", "cy"})

    def statuses(*tokens):
        return [client.get("/", headers={"X-Who": x}).status_code for x in tokens]

    statuses("ann")
    if reason == "an hour":
        clock.advance(3600)
    elif reason == "clear":
        clear(limiter)
    else:
        statuses("bob", "cy")
    assert statuses("x", "y", "z", "ann") == [401, 401, 401, 429]
