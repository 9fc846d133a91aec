"""One ASGI request's response: the app's with our headers added, or ours in its place."""

from collections.abc import Sequence

from starlette.types import Message, Receive, Send

from ..core.errors import CURRENT_REQUEST, RateLimitExceeded
from ..runtime.io import ASYNCIO
from .gate import Gate
from .headers import cors_headers, lacking
from .tab import Tab

_STARTS = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
_SWITCHING_PROTOCOLS = 101
_TRY_AGAIN_LATER = 1013


class ASGIExchange(Tab):
    __slots__ = ("gate", "receive", "server_send")

    gate: Gate
    receive: Receive
    server_send: Send

    async def send(self, message: Message) -> None:
        """What the app is given to send with."""
        if self.reply is not None:  # its response has been replaced
            return
        kind = message["type"]
        if kind in _STARTS:
            status = message.get("status", _SWITCHING_PROTOCOLS)
            theirs = message.get("headers") or ()
            if self.raised is not None and (refusal := self.swallowed_refusal(status)):
                self.gate.refuse(self, refusal.decision)
                await self.send_reply(cors_headers(theirs))
                return
            message = {**message, "headers": self.response_headers(status, theirs)}
        elif kind == "http.response.body" and not message.get("more_body"):
            if self.owes:  # before the client can see the end, and ask again for a slot
                await self.settle(ASYNCIO, costs=False)
            # The server now starts its keep-alive timer, in a copy of this context. Left in that,
            # each request would outlive its response and keep the garbage collector busy.
            token = CURRENT_REQUEST.set(None)
            try:
                await self.server_send(message)
            finally:
                CURRENT_REQUEST.reset(token)
            return
        elif kind == "websocket.close":  # nothing may follow it, not even a refusal
            await self.server_send(message)
            self.server_send = _discard
            return
        await self.server_send(message)

    async def answer(self, refusal: RateLimitExceeded) -> bool:
        """Turn what the app raised into a refusal. False if it is too late for that."""
        if self.reply is None:
            if self.status == _SWITCHING_PROTOCOLS:
                await self._close_socket()
            elif self.status:
                return False
            else:
                self.gate.refuse(self, refusal.decision)
                await self.send_reply()
        return True

    async def send_reply(self, kept: Sequence[tuple[bytes, bytes]] = ()) -> None:
        scope, reply = self.request.raw, self.reply
        assert reply is not None
        prefix = "websocket." if scope["type"] == "websocket" else ""
        if prefix and "websocket.http.response" not in (scope.get("extensions") or ()):
            await self._close_socket()
        elif self.gate.engine.hooks.on_refused is None or not await self._send_own(prefix, kept):
            headers = self.response_headers(reply.status, [*reply.content_headers, *kept])
            await self.server_send(
                {"type": prefix + "http.response.start", "status": reply.status, "headers": headers}
            )
            await self.server_send({"type": prefix + "http.response.body", "body": reply.body})

    async def _send_own(self, prefix: str, kept: Sequence[tuple[bytes, bytes]]) -> bool:
        """Send the response from `on_refused`, if it gives one that works."""

        async def send(message: Message) -> None:
            kind = message["type"].removeprefix("websocket.")
            if kind == "http.response.start":
                theirs = list(message.get("headers", ()))
                theirs += lacking(kept, (name for name, _ in theirs))
                message = {**message, "headers": self.response_headers(message["status"], theirs)}
            await self.server_send({**message, "type": prefix + kind})

        response = await self.gate.own_response(ASYNCIO, self)
        try:
            if response is not None:
                await response(self.request.raw, self.receive, send)
        except Exception as error:
            if self.status:
                raise
            self.gate.report_failure("the response from on_refused", error, self)
        return bool(self.status)

    async def _close_socket(self) -> None:
        await self.server_send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})


async def _discard(message: Message) -> None:
    pass
