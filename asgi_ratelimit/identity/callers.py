"""Who the policy says is calling. This needs no waiting; the engine asks the hooks first."""

from functools import lru_cache
from hashlib import sha256

from ..core.caller import Caller, KeyCaller, UserCaller, short_digest
from ..policy.model import Policy
from .request import RequestView

# Building a caller takes longer than charging one.
_MOST_CACHED = 16_384
_user = lru_cache(maxsize=_MOST_CACHED)(UserCaller)


def caller_of(request: RequestView, policy: Policy) -> Caller:
    """The first answer wins. A key that nobody knows buys nothing."""
    if key := request.presented_key():
        known = policy.keys_seen.get(key) or _by_digest(key, policy)
        if known is not None:
            caller, request.known_key = known
            return caller
    user = request.user
    return request.client_address().caller if user is None else _user(user)


def _by_digest(key: bytes, policy: Policy) -> tuple[Caller, bytes] | None:
    digest = sha256(key).digest()
    if (customer := policy.api_keys.get(digest)) is not None:
        return policy.keys_seen.setdefault(key, (customer, digest))
    plan = policy.identity.api_key_plan
    return (_verified(digest, plan), digest) if plan else None


@lru_cache(maxsize=_MOST_CACHED)
def _verified(digest: bytes, plan: str) -> Caller:
    return KeyCaller(short_digest(digest), plan)


def is_allow_listed(request: RequestView) -> bool:
    number, allow = request.client_address().number, request.rules.allow
    return number is not None and allow is not None and allow.holds(number)
