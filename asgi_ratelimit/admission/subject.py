"""Who asks to be admitted, for what, and whose budget each limit's `per` then means."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Final
from uuid import UUID

from ..core.address import parse_address
from ..core.caller import (
    EVERYONE,
    AddressCaller,
    Caller,
    KeyCaller,
    api_key_digest,
    hashed,
    key_name,
    key_safe,
)
from ..core.limit import PER_ALL, PER_CALLER
from ..identity.callers import Identity
from ..identity.request import RequestView
from ..policy.model import Limits
from .scope import Scope

_NUMBER: Final = re.compile(r"\s*[-+]?\d[\d_]{0,40}(?:\.0*)?\s*")
_NO_SUCH_ATTRIBUTE: Final = (
    "per = %r names none of a caller's attrs (%.200s), so that caller has a budget of their own; "
    "check the spelling, or give the attribute as None"
)


@dataclass(slots=True)
class Subject:
    identity: Identity
    scope: Scope
    # What it costs, by unit. A limit in any other unit is not charged on admission.
    amounts: dict[str, int]
    # The request and its path parameters. A direct call has neither.
    request: RequestView | None = None
    parameters: Mapping[str, str] | None = None
    # By `per`: the value that a direct call gives in place of a request.
    given: Mapping[str, str] | None = None
    # How long it will wait. None leaves that to each limit's own `max_wait`.
    max_wait: int | None = None
    # Whether the same request has been admitted once already.
    is_further_charge: bool = False
    # By budget: what it was charged then, which is not charged again.
    paid: Mapping[str, int] | None = None
    # Whether `identity` is only the request's address until `limit_by` names the caller.
    awaits_caller: bool = False
    # Whether the key is whatever a client typed, which may be a password.
    is_secret: bool = False

    def name_to_log(self) -> str | None:
        """None for a direct call's bare key, which may be an API key or a client's own text."""
        identity, policy = self.identity, self.scope.policy
        if self.request is not None or identity.who in policy.customers:
            return identity.name
        if self.given and self._address(self.given.get("ip")):
            return self.who("ip")
        if self.given is not None or self._key_digest(identity.caller.id) in policy.api_keys:
            return None
        return identity.name

    def limits(self) -> Limits:
        """All that apply, also those that are not charged on admission."""
        return self.scope.limits_for(self.identity).limits

    def who(self, per: str) -> str:
        """The name of the budget's owner. Where `per` has no value, that is the caller."""
        given = self.given.get(per) if self.given else None
        owner: str | None
        if per == PER_CALLER:
            owner = None
        elif per == PER_ALL:
            owner = EVERYONE if given is None else None
        elif per == "ip":
            address = self._address(given)
            owner = self.scope.policy.who(address) if address else None
        elif per == "api_key":
            digest = self._key_digest(given)
            owner = key_name(digest) if digest else None
        elif per.startswith("caller."):
            value = self._attribute(per) if given is None else given
            spell = hashed if given is not None and self.is_secret else key_safe
            owner = None if value is None else "attr:" + spell(value)
        else:
            value = self._chosen_by_client(per) if given is None else given
            # Always a digest, since what a client sends may be a secret.
            owner = None if value is None else "value:" + hashed(_canonical(value))
        return owner or self.identity.who

    def caller_decides(self, per: str) -> bool:
        """Whether the caller alone says whose budget `per` means. A shared one is nobody's."""
        identity, caller = self.identity, self.identity.caller
        if per.startswith("caller."):
            return self._attribute(per) is not None
        return (
            per == PER_CALLER
            or (per == PER_ALL and identity.who == EVERYONE)
            or (per == "ip" and isinstance(caller, AddressCaller))
            or (per == "api_key" and (isinstance(caller, KeyCaller) or bool(identity.key_digest)))
        )

    def _address(self, given: str | None) -> Caller | None:
        if self.request is not None:
            return self.request.client_address().caller
        return Caller.from_ip(given) if given and parse_address(given) else None

    def _key_digest(self, given: str | None) -> bytes | None:
        if given is None:
            return self.identity.key_digest
        return api_key_digest(given)

    def _attribute(self, per: str) -> str | None:
        attrs, name = self.identity.caller.attrs or {}, per.removeprefix("caller.")
        if attrs and name not in attrs and self.request is not None:
            self.request.log.once(per, logging.WARNING, _NO_SUCH_ATTRIBUTE, per, list(attrs))
        value = attrs.get(name)
        return None if value is None or value == "" else str(value)

    def _chosen_by_client(self, per: str) -> str | None:
        """A header, query or path value. None if it is missing, empty or repeated."""
        kind, _, name = per.partition(":")
        if self.request is None or kind == "path":
            return (self.parameters or {}).get(name) or None
        if kind == "header":
            value = (self.request.joined_header(name.encode()) or b"").decode("latin-1").strip()
            # A WSGI server joins repeated lines with a comma, so only a comma shows them.
            return value if value and "," not in value else None
        value, *repeats = self.request.query.getlist(name) or [""]
        return value if value and not repeats else None


def _canonical(value: str) -> str:
    """One spelling for what an app would read as one number or UUID, such as 7 and 007."""
    with suppress(ValueError):
        if _NUMBER.fullmatch(value):
            whole, _, _ = value.partition(".")
            return str(int(whole))
        if 32 <= len(value) <= 45:
            return str(UUID(value))
    return value
