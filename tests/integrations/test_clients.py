"""Clients that retry by themselves, against the example on a real server."""

import openai
import pytest
import urllib3

from tests.support.web_servers import serve

# No route of the example costs more than a plan holds.
WITH_A_DEAR_ROUTE = """
from asgi_ratelimit import cost
from examples.fastapi_app.main import app

@app.get("/everything")
@cost(1000)
async def everything(): ...
"""
# /search allows two a second, but on a busy machine a few more may pass before a refusal.
MOST_CALLS = 25


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    (folder / "extended.py").write_text(WITH_A_DEAR_ROUTE)
    env = {"NOTES_DATABASE": folder / "accounts.sqlite3", "RATELIMIT_STORE": ""}
    with serve("uvicorn", "extended:app", workers=1, env=env, cwd=folder) as server:
        yield server


@pytest.fixture
def statuses():
    return []


@pytest.fixture
def sdk(example, statuses):
    hooks = {"response": [lambda response: statuses.append(response.status_code)]}
    transport = openai.DefaultHttpxClient(event_hooks=hooks, trust_env=False)
    # One retry, so that a wait too short is a failure.
    with openai.OpenAI(
        base_url=example.url, api_key="demo-free", max_retries=1, http_client=transport
    ) as client:
        yield client


def test_urllib3_waits_and_then_succeeds(example):
    # With no back-off of its own, only Retry-After makes it wait.
    with urllib3.PoolManager(retries=urllib3.Retry(total=1)) as pool:
        for _ in range(MOST_CALLS):
            response = pool.request("GET", f"{example.url}/search?q=invoice")
            assert (response.status, response.json()) == (200, [2])
            if response.retries.history:
                break
    assert [attempt.status for attempt in response.retries.history] == [429]


def test_the_openai_sdk_waits_and_then_succeeds(sdk, statuses):
    for _ in range(MOST_CALLS):
        assert sdk.get("/search", cast_to=object) == [1, 2, 3]
        if 429 in statuses:
            break
    assert statuses[-2:] == [429, 200]


def test_the_openai_sdk_does_not_retry_a_cost_that_can_never_fit(sdk, statuses):
    with pytest.raises(openai.RateLimitError):
        sdk.get("/everything", cast_to=object)
    assert statuses == [429]
