"""Keeping API keys and passwords out of text that came from somewhere else."""

import re
from hashlib import sha256

from ..policy.model import Policy

HIDDEN = "***"

_LONGEST_EXCERPT = 100
# Also matches `scheme:/user:password@`, which is how pathlib prints a URL given as a path.
_URL_CREDENTIALS = re.compile(r"(?<=:/)(/?)[^\s/:]*:\S*@")
_URL_PASSWORD = re.compile(r"(?<=password=)[^\s&'\"]+")
_QUERY = re.compile(r"\?[^\s\"]+")
_WORD = re.compile(r"[^\s\"',;:&?/\[\]{}()]+")
_LONG_TOKEN = re.compile(r"[\w+=-]{20,}")
_SECRET_NAMES = ("key", "token", "secret", "passw", "auth", "bearer", "cookie")


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(HIDDEN, _URL_CREDENTIALS.sub(rf"\1{HIDDEN}@", text))


def is_listed_key(text: str, policy: Policy) -> bool:
    return sha256(text.encode("utf-8", "replace")).digest() in policy.api_keys


def excerpt(line: str, policy: Policy) -> str:
    """The start of an unreadable log line, with anything that could be an API key hidden."""
    names = (*_SECRET_NAMES, *(name.decode() for _, name in policy.identity.key_sources))
    text = _QUERY.sub(f"?{HIDDEN}", without_passwords(line[: 10 * _LONGEST_EXCERPT]))
    text = _WORD.sub(lambda word: HIDDEN if is_listed_key(word[0], policy) else word[0], text)
    text = _LONG_TOKEN.sub(HIDDEN, text)
    if found := re.search("|".join(map(re.escape, names)), text, re.IGNORECASE):
        text = text[: found.end()] + HIDDEN
    return text if len(text) <= _LONGEST_EXCERPT else text[:_LONGEST_EXCERPT] + "..."
