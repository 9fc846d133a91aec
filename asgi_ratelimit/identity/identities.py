"""Who is calling, and what a policy knows about them."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import Final

from ..core.caller import NO_ADDRESS, AddressCaller, Caller, KeyCaller, UserCaller, short_digest
from ..core.readable import readable_name, secret_name
from ..policy.model import OwnLimits, Policy
from ..runtime.io import IO
from ..runtime.log import Log
from .hooks import Identify, awaited, checked_caller
from .lookups import Lookups
from .request import RequestView

_MOST_CACHED: Final = 16_384
# Shorter text may be part of an id by chance, or be sent to hide that id.
_SHORTEST_KEY_IN_AN_ID: Final = 12


@dataclass(slots=True)
class Identity:
    caller: Caller
    # The caller's name in a store.
    who: str
    # The caller's name for people to read.
    name: str
    # A plan that exists. None only under a policy that has no plans.
    plan: str | None
    own: OwnLimits | None
    # The SHA-256 of the API key, if a customer, `lookup` or a gateway has vouched for it.
    key_digest: bytes | None
    # Stands for the policy that all this follows from, without keeping that alive after a reload.
    policy_token: Hashable


class Identities:
    """For one policy. They are cached, since building one takes longer than charging it."""

    def __init__(self, policy: Policy, log: Log) -> None:
        # Not at the top: modules that import only the marks should not pay for pydantic.
        from ..policy.caller_limits import CallerLimits

        self.policy = policy
        self._log = log
        self._token = object()
        self._caller_limits = CallerLimits(policy, log)
        self._customers_by_key: dict[bytes, Identity] = {}
        self._of_verified_key = lru_cache(_MOST_CACHED)(self._for_verified_key)
        self._of_user = lru_cache(_MOST_CACHED)(lambda id: self.of(UserCaller(id)))
        self._of_address = lru_cache(_MOST_CACHED)(lambda text: self.of(AddressCaller(text)))

    def of(self, caller: Caller, key_digest: bytes | None = None) -> Identity:
        policy = self.policy
        who = policy.who(caller)
        own = None if caller.limits is None else self._own_limits(caller, who)
        customer = policy.customers.get(who)
        if customer is not None:
            if (override := policy.overrides.get(who)) is not None:
                own = OwnLimits(own.by_name if own else {}, override)
            if customer.attrs and caller is not customer:
                caller = replace(caller, attrs={**customer.attrs, **(caller.attrs or {})})
        name, plan = readable_name(caller, who), self._plan(caller, customer)
        return Identity(caller, who, name, plan, own, key_digest, self._token)

    def of_request(self, request: RequestView) -> Identity:
        """By the policy alone: the first known API key, else the user, else the address."""
        tried: tuple[bytes, ...] = ()
        while key := request.presented_key(tried):
            if identity := self._customers_by_key.get(key) or self._of_new_key(key):
                return identity
            tried += (key,)
        user = request.user
        return self.of_address(request) if user is None else self._of_user(user)

    def of_address(self, request: RequestView) -> Identity:
        return self._of_address(request.client_address().text or NO_ADDRESS)

    def of_hooks_answer(
        self, caller: Caller, request: RequestView, key_digest: bytes | None = None
    ) -> Identity:
        """A hook may have made the id out of the request's API key, which is never shown."""
        identity = self.of(caller, key_digest)
        for key in request.api_keys():
            if key == caller.id or (len(key) >= _SHORTEST_KEY_IN_AN_ID and key in caller.id):
                identity.name = secret_name(caller, identity.who)
        return identity

    async def ask_hooks(
        self, io: IO, request: RequestView, identify: Identify | None, lookups: Lookups | None
    ) -> Identity:
        """As `of_request`, with the program's hooks asked at their place in the order."""
        if identify is not None:
            try:
                answer = await awaited(io, "identify", request.call_hook(identify, request))
                caller = checked_caller("identify", answer)
            except Exception as error:
                self._log.failure("identify", error, *request.api_keys())
                return self.of_address(request)
            if caller is not None:
                return self.of_hooks_answer(caller, request)
        tried: tuple[bytes, ...] = ()
        while lookups is not None and (key := request.presented_key(tried)):
            digest = sha256(key).digest()
            if digest in self.policy.api_keys:
                break
            found = await lookups.answer(io, key, digest, request, self.policy)
            if found is not None and found.caller is not None:
                identity = found.identity
                if identity is None or identity.policy_token is not self._token:
                    identity = found.identity = self.of_hooks_answer(found.caller, request, digest)
                return identity
            tried += (key,)
        return self.of_request(request)

    def _of_new_key(self, key: bytes) -> Identity | None:
        digest = sha256(key).digest()
        if (customer := self.policy.api_keys.get(digest)) is not None:
            return self._customers_by_key.setdefault(key, self.of(customer, digest))
        return self._of_verified_key(digest) if self.policy.identity.api_key_plan else None

    def _for_verified_key(self, digest: bytes) -> Identity:
        return self.of(KeyCaller(short_digest(digest), self.policy.identity.api_key_plan), digest)

    def _own_limits(self, caller: Caller, who: str) -> OwnLimits:
        limits, problems = self._caller_limits.compile(caller.limits)
        for name in problems:
            message = "%s has a limit that cannot be used, so the policy's applies: %s"
            self._log.sparingly((message, name), logging.ERROR, message, who, problems[name])
        return limits

    def _plan(self, caller: Caller, customer: Caller | None) -> str | None:
        policy = self.policy
        if caller.plan is None:
            if type(caller) is AddressCaller:
                return policy.default_plan
            return (customer and customer.plan) or policy.identity.user_plan
        if caller.plan in policy.plans:
            return caller.plan
        self._log.sparingly(
            "unknown plan",
            logging.ERROR,
            "a caller names the unknown plan %.60r, so default_plan applies; the plans are %.300s",
            caller.plan,
            ", ".join(map(repr, list(policy.plans)[:20])),
        )
        return policy.default_plan
