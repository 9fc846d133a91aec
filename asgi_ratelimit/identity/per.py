"""Who a limit charges, given its `per`."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from uuid import UUID

from ..core.address import parse_address
from ..core.caller import EVERYONE, Caller, hashed, key_safe, short_digest
from ..core.limit import PER_CALLER
from ..policy.model import Policy
from .request import RequestView

_NUMBER = re.compile(r"\s*[-+]?\d[\d_]{0,40}(?:\.0*)?\s*")
_NO_SUCH_ATTRIBUTE = (
    "per = %r names none of a caller's attrs (%.200s), so that caller has a budget of their own; "
    "check the spelling, or give the attribute as None"
)


def who_for_request(
    per: str, request: RequestView, caller: Caller, parameters: Mapping[str, str], policy: Policy
) -> str:
    """A value that is missing or repeated falls back to the caller."""
    if per == "ip":
        return policy.who(request.client_address().caller)
    if per == PER_CALLER:
        return policy.who(caller)
    if per == "all":
        return EVERYONE
    if per == "api_key":
        return _key(request.known_key) if request.known_key else policy.who(caller)
    kind, _, name = per.partition(":")
    if kind == "header":
        value = (request.joined_header(name.encode()) or b"").decode("latin-1").strip()
        # A WSGI server joins repeated lines with a comma, so a comma is what shows them.
        return _chosen(value) if value and "," not in value else policy.who(caller)
    if kind == "query":
        values = request.query.getlist(name)
        return _chosen(values[0]) if len(values) == 1 and values[0] else policy.who(caller)
    if kind == "path" and parameters.get(name):
        return _chosen(parameters[name])
    if caller.attrs and kind.startswith("caller.") and kind[7:] not in caller.attrs:
        request.log.once(per, logging.WARNING, _NO_SUCH_ATTRIBUTE, per, list(caller.attrs))
    return _by_attribute(per, caller, policy)


def who_for_key(per: str, key: str | Caller, policy: Policy) -> str:
    """In a direct call the key stands in for `per`, and reaches the budget that requests do."""
    if isinstance(key, Caller):
        return _by_attribute(per, key, policy)
    if per == "ip" and parse_address(key):
        return policy.who(Caller.from_ip(key))
    if per == "api_key":
        return _key(sha256(key.encode("utf-8", "replace")).digest())
    if per.startswith("caller."):
        return _attribute(key)
    return _chosen(key) if ":" in per else Caller._namespace + key_safe(key)


def _by_attribute(per: str, caller: Caller, policy: Policy) -> str:
    if caller.attrs and per.startswith("caller."):
        value = caller.attrs.get(per.removeprefix("caller."))
        if value is not None and value != "":
            return _attribute(str(value))
    return policy.who(caller)


def _key(digest: bytes) -> str:
    return "key:" + short_digest(digest)


def _attribute(value: str) -> str:
    return "attr:" + key_safe(value)


def _chosen(value: str) -> str:
    """Always a digest, since a client's value may be a secret. 7 and 007 are one value."""
    with suppress(ValueError):
        if _NUMBER.fullmatch(value):
            value = str(int(value.partition(".")[0]))
        elif 32 <= len(value) <= 45:
            value = str(UUID(value))
    return "value:" + hashed(value)
