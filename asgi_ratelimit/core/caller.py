"""Who is charged, and their two names.

The stored name, such as `user:#Qx3f`, is the caller's part of a store key. The readable name, such
as `user:auth0|5f7c`, is the same with the id spelled out where that has only a digest. It is one
line of printable text, and no two callers have the same.
"""

import re
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address
from typing import Any, Final, NoReturn
from uuid import UUID

from .address import ipv6_network, parse_address, split_last_hop
from .units import whole_number

NO_ADDRESS: Final = "unknown"
LONGEST_API_KEY: Final = 8192
LONGEST_READABLE_ID: Final = 128
# The one caller that a limit with `per = "all"` charges.
EVERYONE: Final = "id:all"

_is_plain = re.compile(r"[A-Za-z0-9_.@+-]{1,48}").fullmatch


def api_key_digest(key: str) -> bytes:
    """What a policy and an identity keep of an API key that is given as text."""
    return sha256(key.encode("utf-8", "replace")).digest()


def short_digest(digest: bytes) -> str:
    return urlsafe_b64encode(digest[:18]).decode()


def key_name(digest: bytes) -> str:
    """An API key's name in a store."""
    return "key:" + short_digest(digest)


def hashed(text: str) -> str:
    return "#" + short_digest(sha256(text.encode("utf-8", "surrogatepass")).digest())


def key_safe(text: str) -> str:
    """Short plain text as it is, so that keys can be read; anything else as a digest."""
    return text if _is_plain(text) else hashed(text)


class _ReadOnly(dict[str, Any]):
    """A dict that cannot be changed. `dataclasses.asdict`, `json` and `pickle` refuse a proxy."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Caller's attrs and limits are read-only; make a new Caller")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


@dataclass(frozen=True, slots=True, init=False)
class Caller:
    """Who is charged for a request.

    Ids, users (`from_user`) and addresses (`from_ip`) are separate namespaces, so a user who
    signs up as `acme` never shares the budget of the customer `acme`.
    """

    id: str
    plan: str | None
    attrs: Mapping[str, Any] | None = field(hash=False)
    # By the name of a plan or named limit. The limiter checks them when it first uses them.
    limits: Mapping[str, Any] | None = field(hash=False)

    def __init__(
        self,
        id: str | int | UUID,
        plan: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        limits: Mapping[str, Any] | None = None,
    ) -> None:
        if type(id) is not str:
            id = _id_as_text(id)
        if isinstance(plan, Enum):
            plan = plan.value if isinstance(plan.value, str) else plan.name
        if plan is not None and not isinstance(plan, str):
            raise TypeError(f"a caller's plan must be a plan's name, not {type(plan).__name__}")
        _set(self, "id", id)
        _set(self, "plan", plan)
        _set(self, "attrs", None if attrs is None else _ReadOnly(attrs))
        if limits is not None and (type(limits) is dict or isinstance(limits, Mapping)):
            limits = _ReadOnly(limits)
        _set(self, "limits", limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.id, self.plan, self.attrs, self.limits)

    @staticmethod
    def from_ip(address: str | IPv4Address | IPv6Address | None) -> "Caller":
        """The caller that the middleware charges for an anonymous request from `address`."""
        text = NO_ADDRESS if address is None else str(address).strip()
        if "," in text:  # a whole forwarded header, where a client writes all but the last hop
            _, last = split_last_hop(text)
            text = last or NO_ADDRESS
        # A database's address column may give one address as a network.
        parsed = parse_address(text.removesuffix("/128" if ":" in text else "/32"))
        return AddressCaller(parsed.text if parsed else key_safe(text))

    @staticmethod
    def from_user(id: str | int | UUID) -> "Caller":
        """The caller that the middleware charges for the authenticated user `id`."""
        return UserCaller(id)


class UserCaller(Caller):
    __slots__ = ()


class AddressCaller(Caller):
    """Its id is a canonical address, or key-safe text where the peer has none."""

    __slots__ = ()


class KeyCaller(Caller):
    """An API key that a gateway has verified. Its id is a digest of the key."""

    __slots__ = ()


class DigestCaller(Caller):
    """One whose id is known only as a digest. Its own id is its whole name in a store."""

    __slots__ = ()


def _id_as_text(id: object) -> str:
    if isinstance(id, str | int | UUID | IPv4Address | IPv6Address):
        return str(id)
    if (number := whole_number(id)) is None:
        raise TypeError(f"a caller's id must be text or a whole number, not {type(id).__name__}")
    return str(number)


def as_caller(key: str | int | UUID | Caller) -> Caller:
    if isinstance(key, IPv4Address | IPv6Address):
        return Caller.from_ip(key)
    return key if isinstance(key, Caller) else Caller(key)


def stored_name(caller: Caller, ipv6_prefix: int = 64) -> str:
    """The caller's part of a store key, which the rest of the package calls `who`."""
    if isinstance(caller, AddressCaller):
        return "ip:" + (ipv6_network(caller.id, ipv6_prefix) if ":" in caller.id else caller.id)
    if type(caller) is DigestCaller:
        return caller.id
    return _NAMESPACES.get(type(caller), "id:") + key_safe(caller.id)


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


_KINDS: Final[dict[str, type[Caller]]] = {"id": Caller, "user": UserCaller, "key": KeyCaller}
_NAMESPACES: Final[Mapping[type, str]] = {UserCaller: "user:", KeyCaller: "key:"}
_set = object.__setattr__
