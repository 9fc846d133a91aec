"""Replies as a Redis server spells them."""

import re
from typing import Any

import hiredis
from redis.connection import DefaultParser

from .inputs import words

RESP_WORDS = words(
    "-ERR -LOADING -NOAUTH -NOSCRIPT 9223372036854775807 65536 16384",
    *(b"\r\n", b":0\r\n", b":-1\r\n", b":1\r\n", b"$-1\r\n", b"*-1\r\n", b"*0\r\n", b"*1\r\n"),
    *(b"$0\r\n\r\n", b"+?\r\n", b"%1\r\n", b"~1\r\n", b">1\r\n", b"#t\r\n", b",inf\r\n", b"_\r\n"),
    *(b",1.5\r\n", b"(1\r\n", b"-MOVED 1 h:1\r\n", b"-ASK 1 :1\r\n"),
)


def spell(value: Any) -> bytes:
    """Text goes as a simple string, which can be mutated with no length to keep in step."""
    if isinstance(value, list):
        return b"*%d\r\n" % len(value) + b"".join(map(spell, value))
    return b":%d\r\n" % value if isinstance(value, int) else b"+%s\r\n" % value.encode()


def announces_millions(data: bytes) -> bool:
    """hiredis makes room for an array as soon as it is announced, which is not ours to test."""
    return re.search(rb"[*~>%|][0-9]{7}", data) is not None


def first_reply(data: bytes) -> Any:
    """What a connection would hand on, or `...` if it would fail or go on waiting."""
    if announces_millions(data):
        return ...
    reader = hiredis.Reader(replyError=DefaultParser.parse_error, notEnoughData=...)
    reader.feed(data)
    try:
        return reader.gets()
    except Exception:
        return ...
