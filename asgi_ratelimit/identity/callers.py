"""Who the policy says is calling. This needs no waiting; the engine asks the hooks first."""

from hashlib import sha256

from ..core.caller import Caller, KeyCaller, UserCaller, short_digest
from ..policy.model import Policy
from .request import Request


def caller_of(request: Request, policy: Policy, looked_up: Caller | None = None) -> Caller:
    """The first answer wins. A key that nobody knows buys nothing."""
    if key := request._presented_key():
        digest = sha256(key).digest()
        caller = policy.api_keys.get(digest, looked_up)
        if caller is None and policy.identity.api_key_plan:
            caller = KeyCaller(short_digest(digest), policy.identity.api_key_plan)
        if caller is not None:
            request._known_key = digest
            return caller
    user = request.user
    return request._client_address().caller if user is None else UserCaller(user)


def is_allow_listed(request: Request) -> bool:
    number, allow = request._client_address().number, request._rules.allow
    return number is not None and allow is not None and allow.holds(number)
