"""Calling an ASGI app directly, for tests about concurrency and about the messages themselves."""

import asyncio


def scope_for(path="/", headers=(), peer="198.51.100.7", **changes):
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": "http",
        "path": path,
        "query_string": b"",
        "headers": [(k.lower().encode(), v.encode()) for k, v in dict(headers).items()],
        "client": (peer, 4000),
        "server": ("site", 80),
        **changes,
    }


class Call:
    """One request in flight. Await it for the status."""

    def __init__(self, app, *arguments, **changes):
        self.messages = []
        self.streaming = asyncio.Event()
        self._incoming = asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request"})
        scope = scope_for(*arguments, **changes)
        self.task = asyncio.ensure_future(app(scope, self._incoming.get, self._send))

    async def _send(self, message):
        self.messages.append(message)
        if message.get("body"):
            self.streaming.set()
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.drop()  # as a server does, and Quart waits for it

    def drop(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    @property
    def headers(self):
        return {k.decode().lower(): v.decode() for k, v in self.messages[0]["headers"]}

    def __await__(self):
        yield from self.task.__await__()
        return self.messages[0].get("status")


def seen_from(address, app):
    """`app`, with every request from `address`. An older TestClient has no argument for that."""

    async def relocated(scope, receive, send):
        await app(scope | {"client": (address, 4000)}, receive, send)

    return relocated


async def ok(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"ok"})


async def let_others_run():
    for _ in range(20):
        await asyncio.sleep(0)
