"""The recipes for other libraries, run with those libraries against servers on loopback."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import mcp
import pytest
import uvicorn

from asgi_ratelimit import RateLimitExceeded
from tests.support.pages import NEEDS_MCP_2
from tests.support.waiting import eventually


class Provider(BaseHTTPRequestHandler):
    """Answers as OpenAI and Anthropic do. Each answer uses 42 tokens."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls += 1
        usage = {"prompt_tokens": 40, "completion_tokens": 2, "total_tokens": 42}
        if asked["model"] == "busy":
            self.answer(429, {"Retry-After": "600", "X-Should-Retry": "false"}, "{}")
        elif self.path.endswith("/messages"):
            content = [{"type": "text", "text": "Hello"}]
            self.answer_json(content=content, usage={"input_tokens": 40, "output_tokens": 2})
        elif asked.get("stream"):
            chunks = [{"choices": [{"delta": {"content": text}}]} for text in ("Hel", "lo")]
            if asked["stream_options"]["include_usage"]:
                chunks.append({"choices": [], "usage": usage})
            events = "".join(f"data: {x}\n\n" for x in [*map(json.dumps, chunks), "[DONE]"])
            self.answer(200, {"Content-Type": "text/event-stream"}, events)
        else:
            self.answer_json(choices=[{"message": {"content": "Hello"}}], usage=usage)

    def answer_json(self, **fields):
        self.answer(200, {"Content-Type": "application/json"}, json.dumps(fields))

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def provider(read, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.calls = 0
        for sdk in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{sdk}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv(f"{sdk}_API_KEY", "only-for-tests")
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setenv("RATELIMIT_STORE", (tmp_path / "store").as_uri())
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def used(limiter):
    requests, tokens = (limiter.peek(f"llm_{name}", "all") for name in ("requests", "tokens"))
    return requests.limit - requests.remaining, tokens.limit - tokens.remaining


ANOTHER_PROCESS = """
import sys
sys.path.insert(0, sys.argv[1])
from tests.support.pages import Page
page = Page("docs/recipes/llm.md").run("OpenAI")
print(page.ask(page.connect(), "model", "Hi"))
"""


def test_the_sdks_settle_from_usage_across_processes(provider, read, pytestconfig):
    page = read("docs/recipes/llm.md")
    with page.connect() as client, page.connect_to_anthropic() as anthropic:
        assert page.ask(client, "model", "Hi") == "Hello"
        assert page.ask_anthropic(anthropic, "model", "Hi") == "Hello"
        words = page.stream(client, "model", "Hi")
        assert (next(words), used(page.limiter)) == ("Hel", (3, 1084))
        assert (list(words), used(page.limiter)) == (["lo"], (3, 126))
        command = [sys.executable, "-c", ANOTHER_PROCESS, pytestconfig.rootpath]
        assert subprocess.check_output(command, text=True) == "Hello\n"
        assert used(page.limiter) == (4, 168)
        with pytest.raises(RateLimitExceeded):  # more than a minute's tokens
            page.ask(client, "model", "abc" * 28_000)
    assert provider.calls == 4
    page.limiter.close()


def test_a_batch_through_a_small_pool_gets_the_refunds(provider, read):
    page = read("docs/recipes/llm.md", "OpenAI")
    with page.connect() as client, ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda _: page.ask(client, "model", "Hi"), range(40))) == ["Hello"] * 40
        )
    assert used(page.limiter) == (40, 40 * 42)
    page.limiter.close()


def test_the_providers_429_pauses_the_requests(provider, read):
    page = read("docs/recipes/llm.md", "OpenAI")
    with page.connect() as client, pytest.raises(page.openai.RateLimitError):
        page.ask(client, "busy", "Hi")
    assert 590 < page.limiter.check("llm_requests", "all").retry_after <= 600
    page.limiter.close()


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
    app = read("docs/recipes/graphql.md", "Strawberry").graphql_app
    with served(app) as url, httpx2.Client(trust_env=False) as client:

        def run(kind, field, count):
            fields = " ".join(f"f{number}: {field}" for number in range(count))
            return client.post(url, json={"query": f"{kind} {{ {fields} }}"})

        cheap = run("query", "greeting", 300)
        assert len(cheap.json()["data"]) == 300
        assert [cheap.headers[f"x-ratelimit-{x}"] for x in ("limit", "remaining")] == [
            "1000",
            "700",
        ]

        invited = run("mutation", 'invite(email: "a")', 3).json()
        assert list(invited["data"].values()) == ["a", "a", None]
        assert 3590 < invited["errors"][0]["extensions"]["retryAfter"] <= 3600

        dear = run("query", "greeting", 1001).json()
        assert (dear["data"], dear["errors"][0]["extensions"]["code"]) == (None, "RATE_LIMITED")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_tool(read, monkeypatch, mode):
    pytest.importorskip("mcp.server.mcpserver", reason=NEEDS_MCP_2)
    monkeypatch.setenv("NO_PROXY", "*")
    with served(read("docs/recipes/graphql.md").mcp_app) as url:
        async with mcp.Client(f"{url}/mcp", mode=mode) as client:
            results = [await client.call_tool("search", {"words": "tea"}) for _ in range(3)]
    assert [result.is_error for result in results] == [False, False, True]
    assert "'searches' (2/minute) exceeded. Try again in" in results[2].content[0].text
