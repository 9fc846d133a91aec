"""A caller's name for people to read, such as `user:auth0|5f7c`, and the caller that it names.

It is the caller's name in a store, with the id spelled out where that has only a digest. It is one
line of printable text, and no two callers have the same.
"""

from contextlib import suppress
from typing import Final

from .caller import AddressCaller, Caller, DigestCaller, KeyCaller, UserCaller, hashed

LONGEST_READABLE_ID: Final = 128

_KINDS: Final[dict[str, type[Caller]]] = {"id": Caller, "user": UserCaller, "key": KeyCaller}


def readable_name(caller: Caller, who: str) -> str:
    """`who` is the caller's name in a store. An id that is too long stays a digest."""
    if "#" not in who or isinstance(caller, AddressCaller | DigestCaller):
        return who
    id = caller.id
    if len(id) > LONGEST_READABLE_ID:
        return who
    kind, _, _ = who.partition(":")
    text = escaped(id.replace("\\", "\\\\"))
    # An id must not pass for a digest.
    return f"{kind}:\\x23{text[1:]}" if text.startswith("#") else f"{kind}:{text}"


def secret_name(caller: Caller, who: str) -> str:
    """In place of the readable name, where the id may be an API key or a client's own text."""
    kind, _, _ = who.partition(":")
    return f"{kind}:{hashed(caller.id)}"


def caller_named(name: str) -> Caller:
    """The caller with this readable name. An IPv6 network gives its first address."""
    kind, _, text = name.partition(":")
    if kind == "ip":
        address, _, _ = text.partition("/")
        return AddressCaller(address)
    if kind in _KINDS and not text.startswith("#"):
        with suppress(UnicodeDecodeError):  # the name may have come from a damaged store
            return _KINDS[kind](text.encode("latin-1", "backslashreplace").decode("unicode_escape"))
    return DigestCaller(name)


def escaped(text: str) -> str:
    """The text, with control and invisible characters spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
