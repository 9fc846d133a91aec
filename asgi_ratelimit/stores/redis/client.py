"""Sending a command to whichever node has its key, and noticing outages and their end."""

from contextlib import suppress
from typing import Any

from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    MovedError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    ResponseError,
    TryAgainError,
)

from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...runtime.io import BLOCKING, IO, run_blocking
from ...runtime.log import Log
from ...runtime.periodic import PeriodicTask
from ..contract import StoreError
from .endpoint import WRONG_PASSWORD, Command
from .node import Node
from .topology import LAYOUTS

_PROBE_SECONDS = 0.2
_MOST_ATTEMPTS = 12
_CLUSTER_ERRORS: dict[str, type[ResponseError]] = {
    "ASK": AskError,
    "CROSSSLOT": ClusterCrossSlotError,
    "MOVED": MovedError,
    "TRYAGAIN": TryAgainError,
}
# redis-py takes these codes out of the message, and older versions keep them nowhere else.
_CODES = {NoPermissionError: "NOPERM", OutOfMemoryError: "OOM", ReadOnlyError: "READONLY"}


class Client:
    def __init__(self, settings: StoreSettings, log: Log) -> None:
        self.topology = LAYOUTS[settings.url.layout](settings, log)
        self._pause = settings.timeout / SECOND / _MOST_ATTEMPTS
        self._probing = PeriodicTask("probe", _PROBE_SECONDS, self._probe, log)

    async def call(
        self, io: IO, key: str, *commands: Command, is_step: bool = False
    ) -> tuple[Node, Any]:
        """Return the node that answered and its last reply, which may be an error.

        A command is sent again only when it surely was not applied.
        """
        self._probing.start()
        node = asked = None
        try:
            for _ in range(_MOST_ATTEMPTS):
                node = asked or self.topology.node_for(key) or await self.topology.ask(io)
                sending = _asking(commands) if asked else commands
                asked = None
                try:
                    reply = await node.call(io, *sending, is_step=is_step)
                except StoreError as error:
                    if error.maybe_applied or self.topology.node_for(key) is node:
                        raise
                    continue
                if not isinstance(reply, ResponseError):
                    return node, reply
                reply = _recognised(reply)
                if isinstance(reply, MovedError):
                    await self.topology.moved(io, node, reply)
                elif isinstance(reply, AskError):
                    asked = self.topology.node_at((reply.host or node.address[0], reply.port))
                elif isinstance(reply, TryAgainError):
                    await io.sleep(self._pause)
                else:
                    return node, reply
            raise StoreError("a slot has been between two nodes for longer than store_timeout")
        except StoreError as error:
            (node or self.topology).outage.begin(error)
            raise

    def reject(self, node: Node, cause: object) -> StoreError:
        """Treat a reply that decides nothing as an outage, and return the error to raise."""
        if "unauthenticated" in str(cause):  # Redis's answer to a long command before AUTH
            cause = WRONG_PASSWORD
        elif isinstance(cause, ResponseError):
            code = getattr(cause, "status_code", None) or _CODES.get(type(cause), "ERR")
            cause = f"it answered {code}: {cause!s:.200}"
        error = node.fail(str(cause), maybe_applied=True)
        node.outage.begin(error)
        return error

    async def close(self, io: IO) -> None:
        self._probing.stop()
        for node in self.topology.nodes():
            await node.close(io)

    def _probe(self) -> None:
        run_blocking(self.topology.refresh(BLOCKING))
        for node in self.topology.nodes():
            if node.failure is not None:
                node.probe()


def _recognised(error: ResponseError) -> ResponseError:
    """An older redis-py gives a cluster's errors their classes only in its cluster client."""
    code, _, detail = str(error).partition(" ")
    with suppress(KeyError, ValueError):
        return _CLUSTER_ERRORS[code](detail)
    return error


def _asking(commands: tuple[Command, ...]) -> tuple[Command, ...]:
    """A node that is importing a slot serves only the one command after each ASKING."""
    return tuple(each for command in commands for each in (("ASKING",), command))
