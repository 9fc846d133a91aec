"""Calls that are not steps. A bad reply opens no circuit breaker, as limits may still work."""

from collections.abc import Sequence
from importlib.resources import files
from typing import TypeVar

from redis.exceptions import ResponseError

from ...runtime.io import IO
from .client import RedisClient, described, feature_error

Reply = TypeVar("Reply")


def lua_source(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")


async def get(io: IO, client: RedisClient, key: str) -> bytes:
    """Empty if the key is missing, or holds another type."""
    _, reply = await client.call(io, key, ("GET", key))
    if reply is None or (isinstance(reply, ResponseError) and "WRONGTYPE" in described(reply)):
        return b""
    if isinstance(reply, bytes):
        return reply
    raise feature_error(reply)


async def run_script(
    io: IO,
    client: RedisClient,
    source: str,
    keys: Sequence[str],
    arguments: Sequence[str | int],
    expected: type[Reply],
) -> Reply:
    """The call goes to whichever server has the first key."""
    _, reply = await client.call(io, keys[0], ("EVAL", source, len(keys), *keys, *arguments))
    if isinstance(reply, expected):
        return reply
    raise feature_error(reply)
