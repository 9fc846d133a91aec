"""The apps in the guides do what the text beside them says."""

import json
import os
import re
import subprocess
import sys

from fastapi import FastAPI
from starlette.responses import Response
from starlette.testclient import TestClient

from asgi_ratelimit import Limiter, RateLimitMiddleware, current_decision
from tests.support.asgi_calls import seen_from
from tests.support.pages import ROOT, Page
from tests.support.sites import AsgiSite


def shown_response(page):
    head, _, body = Page(page).only("http").partition("\n\n")
    status, *lines = head.strip().splitlines()
    return int(status.split()[1]), dict(line.split(": ") for line in lines), body


def left_after(response):
    return int(response.headers["x-ratelimit-remaining"])


def test_the_one_liner(read):
    response = TestClient(read("README.md").app).get("/")
    assert (response.headers["x-ratelimit-limit"], left_after(response)) == ("100", 99)


def test_the_readmes_paid_api(read):
    read("README.md")
    limiter = Limiter.from_file("ratelimit.toml")
    client = TestClient(seen_from("203.0.113.1", RateLimitMiddleware(Response(), limiter)))
    assert client.post("/export", headers={"X-API-Key": "demo-pro"}).status_code == 200
    assert limiter.usage("acme")[1].used == 20
    assert [client.post("/export").status_code for _ in range(2)] == [200, 429]
    limiter.close()


def test_getting_started(read):
    with TestClient(read("docs/index.md").app) as client:
        assert "x-ratelimit-limit" not in client.get("/health").headers
        assert left_after(client.post("/export", headers={"X-API-Key": "demo-pro"})) == 980
        first, second = client.post("/export"), client.post("/export")
    status, headers, _ = shown_response("docs/index.md")
    assert (first.status_code, second.status_code) == (200, status)
    assert second.headers["x-ratelimit-reset"]
    assert {name: second.headers[name] for name in headers} == headers


def test_plans_rules_and_marks(read):
    page = read("docs/limits.md", "Marks")
    page.app.post("/export")(lambda: "")
    page.app.post("/signup")(lambda: "")
    client = TestClient(page.app, headers={"X-API-Key": "demo-free"})
    assert left_after(client.post("/export")) == 80
    assert left_after(client.get("/report?format=pdf")) == 70
    assert left_after(client.get("/search")) == 9
    assert left_after(client.post("/feedback")) == 4
    assert left_after(client.post("/signup")) == 2
    for path in ("/version", "/static", "/static/a/b.css"):
        assert "x-ratelimit-limit" not in client.get(path).headers
    assert left_after(client.get("/search", headers={"X-API-Key": "demo-pro"})) == 99
    assert left_after(client.get("/report", headers={"X-API-Key": "demo-pro"})) > 4990


def test_who_is_charged(read):
    page = read("docs/callers.md", "Keys in a database")
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=page.limiter)
    app.get("/")(lambda: f"{current_decision().caller.id} on {current_decision().plan}")
    client = TestClient(seen_from("203.0.113.5", app))
    keys = [{"X-API-Key": "key-1"}, {"Authorization": "Bearer key-1"}, {"X-API-Key": "made-up"}]
    assert [(x.json(), left_after(x)) for x in (client.get("/", headers=key) for key in keys)] == [
        ("881 on pro", 999),
        ("881 on pro", 998),
        ("203.0.113.5 on anonymous", 29),
    ]


def test_identify(read):
    site = AsgiSite(read("docs/callers.md", "Tokens and cookies").limiter)
    assert site.get("/", {"Cookie": "session=session-1"}).remaining == 999
    assert site.get("/", {"Cookie": "session=made-up"}).remaining == 29


def test_proxies(read):
    read("docs/callers.md")
    site = AsgiSite(Limiter.from_file("ratelimit.toml"))

    def through_proxy(forwarded):
        return site.get("/", {"X-Forwarded-For": forwarded}, peer="10.0.0.1")

    assert through_proxy("203.0.113.5").remaining == 29
    assert through_proxy("192.0.2.1, 203.0.113.5").remaining == 28
    assert "x-ratelimit-limit" not in through_proxy("192.0.2.1").headers


def test_the_client_behind_a_proxy(read):
    read("docs/callers.md")
    charged = []
    limiter = Limiter.from_file(
        "ratelimit.toml", on_decision=lambda request, decision: charged.append(decision.caller.id)
    )
    rows = Page("docs/callers.md").table_under("Behind a proxy")
    for peer, forwarded, _ in rows:
        AsgiSite(limiter).get("/", {"X-Forwarded-For": forwarded}, peer=peer)
    assert charged and charged == [client for _, _, client in rows]


def test_the_usual_algorithms(read, clock):
    read("docs/limits.md", "Windows and bursts")
    limiter = Limiter.from_file("ratelimit.toml", clock=clock)
    for name, at_once, wait in [("default", 100, 60), ("uploads", 20, 1), ("partner", 1, 0.1)]:
        assert limiter.check(name, "ann", at_once)
        assert limiter.check(name, "ann").retry_after == wait


def test_header_styles_and_the_refusal(make):
    for style, shown in Page("docs/responses.md").table_under("Headers"):
        site = AsgiSite(make({"plans": {"free": "100/minute"}, "headers": style.strip("`")}))
        headers = site.get().headers
        lines = [f"{name}: {headers[name]}" for name in ("RateLimit-Policy", "RateLimit")]
        assert re.findall("`(.*?)`", shown) == lines
    site = AsgiSite(make({"plans": {"free": "100/minute"}}))
    refusal = [site.get() for _ in range(101)][-1]
    status, headers, body = shown_response("docs/responses.md")
    assert (refusal.status, refusal.json()) == (status, json.loads(body))
    assert {name: refusal.headers[name] for name in headers} == headers


def test_your_own_response(read, make):
    site = AsgiSite(make("1/minute", on_refused=read("docs/responses.md").on_refused))
    refusal = [site.get() for _ in range(2)][-1]
    assert (refusal.status, refusal.json()) == (429, {"error": "slow_down", "wait": 60})
    assert refusal.headers["retry-after"] == "60"


def test_a_limit_bans(read, clock):
    read("docs/bans.md")
    limiter = Limiter.from_file("ratelimit.toml", clock=clock)
    site = AsgiSite(limiter).route("/search")
    assert site.statuses(5, "/search") == [200, 200, 429, 429, 429]
    assert site.get().headers["retry-after"] == "900"
    [ban] = limiter.bans()
    assert (ban.remaining, ban.reason) == (900, "refused 3 times by 'search'")
    limiter.unban(ban.caller)
    assert (site.get().status, site.get(peer="192.0.2.9").status) == (200, 403)


def test_metrics_of_one_process(read):
    client = TestClient(read("docs/operating.md", "Metrics").app)
    client.get("/")
    assert "ratelimit_degraded 0.0" in client.get("/metrics").text


SCRAPE = """
from starlette.testclient import TestClient
from tests.support.pages import Page

client = TestClient(Page("docs/operating.md").run("Metrics").app)
client.get("/")
print(client.get("/metrics").text)
"""


def test_metrics_add_up_over_processes(tmp_path):
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    for run in ("first", "second"):
        (tmp_path / run).mkdir()
        environment["TMPDIR"] = str(tmp_path / run)  # so that the page starts with fresh budgets
        command = [sys.executable, "-c", SCRAPE]
        text = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert 'ratelimit_decisions_total{limit="default",outcome="allowed",plan="default"} 2.0' in text
