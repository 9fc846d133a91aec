"""The recipes for other libraries, run with those libraries against servers on loopback."""

import threading
from contextlib import contextmanager

import httpx2
import mcp
import pytest
import uvicorn

from tests.support.pages import NEEDS_MCP_2
from tests.support.waiting import eventually


@contextmanager
def served(app):
    config = uvicorn.Config(app, "127.0.0.1", 0, log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def test_strawberry(read):
    app = read("docs/recipes.md", "GraphQL").graphql_app
    fields = " ".join(f'f{number}: search(words: "tea")' for number in range(3))
    with served(app) as url, httpx2.Client(trust_env=False) as client:
        answer = client.post(url, json={"query": f"{{ {fields} }}"}).json()
    assert list(answer["data"].values()) == ["tea", "tea", None]
    assert answer["errors"][0]["extensions"] == {"code": "RATE_LIMITED"}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_tool(read, monkeypatch, mode):
    pytest.importorskip("mcp.server.mcpserver", reason=NEEDS_MCP_2)
    monkeypatch.setenv("NO_PROXY", "*")
    with served(read("docs/recipes.md", "MCP tools").mcp_app) as url:
        async with mcp.Client(f"{url}/mcp", mode=mode) as client:
            results = [await client.call_tool("search", {"words": "tea"}) for _ in range(3)]
    assert [result.is_error for result in results] == [False, False, True]
    assert "'searches' (2/minute) exceeded. Try again in" in results[2].content[0].text
