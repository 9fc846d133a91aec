"""The recipes for OpenAI and Anthropic, run with their SDKs against a server on loopback that
counts and refuses by each provider's published rule."""

import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from asgi_ratelimit import Limiter, RateLimitExceeded

PAGE = "docs/outbound.md"
PER_MINUTE = {"tokens": 30_000, "input_tokens": 30_000, "output_tokens": 8_000}
ANSWER_TOKENS = 2


class Provider(ThreadingHTTPServer):
    """Each limit is a bucket that refills evenly. Four characters are a token."""

    def __init__(self, clock):
        super().__init__(("127.0.0.1", 0), Handler)
        self.counted, self.statuses, self.cache = Counter(), Counter(), set()
        self.answer_tokens = ANSWER_TOKENS
        self._clock, self._lock, self._full_at = clock, threading.Lock(), Counter()

    def take(self, **amounts):
        """Counts the amounts, and gives the seconds until they fit. 0 if they do now."""
        with self._lock:
            now = self._clock()
            full_at = {
                unit: max(self._full_at[unit], now) + 60 * amount / PER_MINUTE[unit]
                for unit, amount in amounts.items()
            }
            if (excess := round(max(full_at.values()) - now - 60, 3)) > 0:
                return excess
            self._full_at = Counter({**self._full_at, **full_at})
            self.counted.update(amounts)
            return 0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": []})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/files"):
            self.answer(200, {"id": "file-1"})
        elif self.path.endswith("/messages"):
            self.as_anthropic(json.loads(body))
        else:
            self.as_openai(json.loads(body))

    def as_openai(self, asked):
        """The greater of the longest answer and the prompt, whatever comes of the call."""
        prompt = asked.get("input") or "".join(x["content"] for x in asked["messages"])
        longest = next((n for name, n in asked.items() if name.startswith("max_")), 0)
        if seconds := self.server.take(tokens=max(longest * asked.get("n", 1), len(prompt) // 4)):
            self.answer(429, {}, {"x-ratelimit-reset-tokens": f"{seconds:g}s"})
        elif asked["model"] == "broken":
            self.answer(500, {}, {"Retry-After-Ms": "1"})
        elif asked.get("stream"):
            chunks = [{"choices": [{"delta": {"content": text}}]} for text in ("Hel", "lo")]
            events = "".join(f"data: {x}\n\n" for x in [*map(json.dumps, chunks), "[DONE]"])
            self.answer(200, events, {"Content-Type": "text/event-stream"})
        else:
            usage = {"total_tokens": len(prompt) // 4 + ANSWER_TOKENS}
            self.answer(200, {"choices": [{"message": {"content": "Hello"}}], "usage": usage})

    def as_anthropic(self, asked):
        """Input with cache writes but not cache reads, and the output that is produced."""
        server, cached = self.server, "".join(x["text"] for x in asked.get("system", ()))
        fresh = sum(len(x["content"]) for x in asked["messages"]) // 4
        written = 0 if cached in server.cache else len(cached) // 4
        output = server.answer_tokens
        if seconds := server.take(input_tokens=fresh + written, output_tokens=output):
            self.answer(429, {}, {"Retry-After": f"{seconds + 1:.0f}"})
            return
        server.cache.add(cached)
        usage = {
            "input_tokens": fresh,
            "cache_creation_input_tokens": written if cached else None,
            "cache_read_input_tokens": len(cached) // 4 - written,
            "output_tokens": output,
        }
        self.answer(200, {"content": [{"type": "text", "text": "Hello"}], "usage": usage})

    def answer(self, status, body, headers=None):
        self.server.statuses[status] += 1
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def provider(read, clock, monkeypatch):
    with Provider(clock) as server:
        for sdk in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{sdk}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv(f"{sdk}_API_KEY", "only-for-tests")
        monkeypatch.setenv("NO_PROXY", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def page(provider, read, clock, monkeypatch):
    """The page's samples, on the provider's clock."""
    monkeypatch.setattr(Limiter, "from_file", partial(Limiter.from_file, clock=clock))
    return read(PAGE, "Anthropic")


def used(page, name):
    return {each.unit: each.used for each in page.limiter.peek(name, "all").limits}


def chat(client, prompt="Hi", model="model", **options):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def question(cached=""):
    system = [{"type": "text", "text": cached, "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": "four" * 10}]
    asked = {"model": "model", "messages": messages, "max_tokens": 16_000}
    return asked | ({"system": system} if cached else {})


def assert_waits_for_the_next_minute(clock, call):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call)
        has_gone = bool(wait([waiting], 0.1).done)
        clock.advance(61)
        assert waiting.result() and not has_gone


def test_openai_short_answers_cost_their_longest(provider, page, clock):
    with page.connect_to_openai() as client:
        ask = partial(chat, client, max_completion_tokens=1000)
        assert [ask().choices[0].message.content for _ in range(28)] == ["Hello"] * 28
        assert used(page, "openai") == {"requests": 28, "tokens": provider.counted["tokens"]}
        assert_waits_for_the_next_minute(clock, ask)
    assert provider.statuses == {200: 29}


def test_openai_long_prompts_cost_their_length(provider, page, clock):
    with page.connect_to_openai() as client:
        ask = partial(chat, client, "four" * 10_000, max_tokens=10)
        assert ask() and ask()
        assert used(page, "openai")["tokens"] >= provider.counted["tokens"] == 20_000
        assert_waits_for_the_next_minute(clock, ask)
        with pytest.raises(openai.APIConnectionError) as raised:
            chat(client.with_options(max_retries=0), "four" * 30_000)
    assert "can never fit" in str(raised.value.__cause__)
    assert provider.statuses == {200: 3}


def test_openai_streams_retries_and_other_calls(provider, page):
    with page.connect_to_openai() as client:
        chunks = chat(client, max_tokens=100, stream=True)
        assert [chunk.choices[0].delta.content for chunk in chunks] == ["Hel", "lo"]
        chat(client, max_tokens=100, n=3)
        client.responses.create(model="model", input="Hi", max_output_tokens=500)
        with pytest.raises(openai.InternalServerError):
            chat(client, model="broken", max_tokens=1000)  # it is sent three times
        client.models.list()
        client.files.create(file=b"text", purpose="batch")
    assert used(page, "openai") == {"requests": 8, "tokens": 3900}
    assert provider.counted == {"tokens": 3900}


def test_openais_429_pauses_the_calls(provider, page):
    provider.take(tokens=30_000)  # by a program that does not share the limit
    with page.connect_to_openai().with_options(max_retries=0, timeout=1) as client:
        with pytest.raises(openai.RateLimitError):
            chat(client, max_tokens=15_000)
        with pytest.raises(openai.APIConnectionError) as raised:
            chat(client)
    assert (raised.value.__cause__.decision.retry_after, provider.statuses) == (30, {429: 1})


def test_anthropic_cache_writes_count(provider, page, clock):
    with page.connect_to_anthropic() as client:
        for letter in "abcde":
            assert page.ask_anthropic(client, question(letter * 20_000)).content[0].text == "Hello"
        assert used(page, "anthropic_tokens") == provider.counted
        assert provider.counted == {"input_tokens": 25_050, "output_tokens": 10}
        sixth = partial(page.ask_anthropic, client, question("f" * 20_000))
        assert_waits_for_the_next_minute(clock, sixth)
        with pytest.raises(RateLimitExceeded):  # more than a minute's tokens
            page.ask_anthropic(client, question("abc" * 28_000))
    assert provider.statuses == {200: 6}


def test_anthropic_cache_reads_and_short_answers_are_refunded(provider, page):
    with page.connect_to_anthropic() as client, ThreadPoolExecutor(3) as pool:
        ask = partial(page.ask_anthropic, client, question("a" * 20_000))
        assert ask() and all(pool.map(lambda _: ask(), range(39)))
    assert provider.counted == {"input_tokens": 5400, "output_tokens": 80}
    assert used(page, "anthropic_tokens") == provider.counted
    assert (used(page, "anthropic"), provider.statuses) == ({"requests": 40}, {200: 40})


def test_anthropic_output_has_a_limit_of_its_own(provider, page, clock):
    provider.answer_tokens = 1000
    with page.connect_to_anthropic() as client:
        ask = partial(page.ask_anthropic, client, question())
        assert all(ask() for _ in range(7))
        assert_waits_for_the_next_minute(clock, ask)
    assert provider.statuses == {200: 8}


ANOTHER_PROCESS = f"""
import sys
sys.path.insert(0, sys.argv[1])
from tests.support.pages import Page
client = Page({PAGE!r}).run("OpenAI").connect_to_openai()
client.responses.create(model="model", input="Hi", max_output_tokens=500)
"""


def test_processes_share_the_limits(provider, read, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("RATELIMIT_STORE", (tmp_path / "store").as_uri())
    page = read(PAGE, "OpenAI")
    subprocess.run([sys.executable, "-c", ANOTHER_PROCESS, pytestconfig.rootpath], check=True)
    assert used(page, "openai") == {"requests": 1, "tokens": 500}
