import importlib

import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import Caller
from asgi_ratelimit.testing import clear

FREE = {"X-API-Key": "demo-free"}


@pytest.fixture
def main(tmp_path, monkeypatch):
    monkeypatch.delenv("RATELIMIT_STORE", raising=False)
    main = importlib.import_module("examples.fastapi_app.main")
    monkeypatch.setattr(main.accounts, "DATABASE", tmp_path / "accounts.sqlite3")
    clear(main.limiter)
    return main


@pytest.fixture
def client(main):
    with TestClient(main.app) as client:
        yield client


def test_its_marks_and_rules_all_take_effect(main, client):
    main.limiter.validate(main.app)
    assert client.post("/export", headers=FREE).headers["x-ratelimit-remaining"] == "80"


def test_login_counts_every_spelling_of_an_account(client):
    def log_in(email, password):
        return client.post("/login", json={"email": email, "password": password}).status_code

    assert log_in("pro@example.com", "correct horse") == 200
    spellings = ["pro@example.com", " PRO@example.com", "\uff50ro@example.com"] * 2
    assert [log_in(email, "guess") for email in spellings] == [401] * 5 + [429]
    assert log_in("free@example.com", "correct horse") == 200


def test_a_stream_is_settled_at_one_token_a_word(main, client):
    assert len(client.post("/notes/1/read-aloud", headers=FREE).text.split()) == 6
    assert main.limiter.check("free", Caller("hobbyist"), tokens=1994)


def test_the_partner_call(client):
    assert client.post("/notes/3/translate", headers=FREE).text.startswith("ASK THE CARRIER")
