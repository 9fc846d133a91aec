"""Turning the fuzzer's bytes into what a parser takes."""

import re

_RUN = re.compile(rb"(.)\x7f", re.DOTALL)
_RUN_LENGTH = 4400

# After any byte, stands for a run of it that is longer than `int` will read.
STRETCH = b"\x7f"


def stretched(data: bytes) -> bytes:
    """Mutation alone hardly ever grows a field to thousands of bytes."""
    return _RUN.sub(lambda found: found[1] * _RUN_LENGTH, data, count=2)


def text_of(data: bytes) -> str:
    """Bad bytes become lone surrogates, as they do in `os.environ`."""
    return stretched(data).decode("utf-8", "surrogateescape")


def words(text: str, *others: bytes) -> list[bytes]:
    return [*(word.encode() for word in text.split()), *others, STRETCH]
