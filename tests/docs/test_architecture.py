"""The architecture page names files that exist, and those that a request really runs."""

import asyncio
import contextvars
import re
import sys
from pathlib import Path

import asgi_ratelimit
from asgi_ratelimit import Limiter, RateLimitMiddleware

PACKAGE = Path(asgi_ratelimit.__file__).parent
ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def files_in(text):
    return set(re.findall(r"`([a-z_/]+\.(?:py|lua))`", text))


def test_every_file_that_it_names_exists():
    assert [x for x in files_in(PAGE) if not ((PACKAGE / x).exists() or (ROOT / x).exists())] == []


def test_a_request_runs_the_files_that_it_lists():
    ran = set()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    async def send(message):
        pass

    def note(frame, event, argument):
        ran.add(Path(frame.f_code.co_filename))

    async def serve():
        # With a stopped clock, no sweep falls due.
        limited = RateLimitMiddleware(app, Limiter("9/day", store="memory://", clock=lambda: 1.0))
        scope = {"type": "http", "method": "GET", "path": "/", "client": ("8.8.8.8", 1)}
        await limited(dict(scope), None, send)
        sys.setprofile(note)
        try:
            await limited(dict(scope), None, send)
        finally:
            sys.setprofile(None)

    # In an empty context, since an earlier test may have abandoned a hold in this one.
    contextvars.Context().run(asyncio.run, serve())
    table = PAGE[PAGE.index("| Open |") : PAGE.index("The default store is a file")]
    ours = {each.relative_to(PACKAGE).as_posix() for each in ran if PACKAGE in each.parents}
    # The router looks for new routes only in a process where some have been marked.
    assert ours - {"routing/discovery.py"} <= files_in(table)
    assert files_in(table) <= ours
