"""What the samples of "Billing" do not call: the routes, the rollover and the commands."""

import hmac
import json
import shlex
import sys

import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import Caller
from asgi_ratelimit.cli import main
from asgi_ratelimit.testing import disabled
from tests.support.pages import Page

PAGE = "docs/billing.md"


@pytest.fixture
def page(read):
    return read(PAGE, "A usage page")


@pytest.fixture
def ann(page):
    """She has $5 of credit, less the 45 millionths that three tokens cost."""
    client = TestClient(page.app, headers={"X-API-Key": "key-1"})
    assert client.post("/chat?prompt=one+two+three").text == "one\ntwo\nthree\n"
    return client


def quota_of(client):
    quota = client.get("/usage").json()["limits"][1]
    return quota["used"], quota["credit"], quota["remaining"]


def test_there_is_no_chat_without_credit(read):
    client = TestClient(read(PAGE, "What is billed").app)
    keys = [{}, {"X-API-Key": "key-1"}]
    assert [client.post("/chat?prompt=a", headers=key).status_code for key in keys] == [429, 429]


def test_a_payment_and_an_upgrade(page, ann, monkeypatch):
    monkeypatch.setenv("BILLING_SECRET", "s3cret")

    def send(secret=b"s3cret", account="ann"):
        body = json.dumps({"account": account, "id": "invoice-1", "paid": 300}).encode()
        headers = {"X-Signature": hmac.new(secret, body, "sha256").hexdigest(), "X-API-Key": ""}
        return ann.post("/billing/webhook", content=body, headers=headers).status_code

    assert [send(b"guess"), send(account="nobody"), send(), send()] == [401, 404, 204, 204]
    assert quota_of(ann) == (45, 5_000_255, 5_000_255)
    page.ACCOUNTS["ann"] = Caller("ann", "pro", page.ACCOUNTS["ann"].attrs)
    page.limiter.invalidate("ann")
    assert quota_of(ann) == (45, 5_000_255, 25_000_255)
    assert ann.get("/usage", headers={"X-API-Key": "made up"}).status_code == 401


def test_the_usage_page_does_not_fail_while_limits_are_off(page, ann):
    with disabled(page.limiter):
        assert ann.get("/usage").status_code == 401


def test_the_rollover(read):
    page = read(PAGE, "Quotas")
    page.limiter.check("pro", "acme", micros=4_000_000)
    page.clock.advance(30 * 86400)
    assert page.limiter.usage("acme")[1].credit == 10_000_000


def test_the_commands(page, ann, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "main", page)
    page.clock.advance(86400)
    ann.post("/chat?prompt=one+two")
    seen = []
    for line in Page("docs/cli.md").only("sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0
        seen.append(quota_of(ann)[:2])
    assert seen == [(75, 4_999_925), (75, 4_999_925), (75, 5_999_925), (30, 5_999_970)]
    assert [day["granted"] for day in ann.get("/usage").json()["days"]] == [45, -15]
