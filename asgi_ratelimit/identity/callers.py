"""Who is calling, and what a policy knows about them."""

import logging
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import Final

from ..core.caller import (
    NO_ADDRESS,
    AddressCaller,
    Caller,
    KeyCaller,
    UserCaller,
    readable_name,
    secret_name,
    short_digest,
)
from ..core.errors import CannotDecide, suggest
from ..policy.model import OwnLimits, Policy
from ..runtime.cache import BoundedCache
from ..runtime.io import IO
from ..runtime.log import Log
from .guesses import TurnedAway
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
        # The stored names of callers whose id has turned out to hold their API key.
        self._secret: BoundedCache[str, bool] = BoundedCache(_MOST_CACHED)
        self.has_quotas = _has_quotas(policy)
        # Whether a request of a signed-in user has come, so that a bare id may mean one.
        self.has_users = policy.identity.has_user_plan
        self._of_verified_key = lru_cache(_MOST_CACHED)(self._for_verified_key)
        self._of_user = lru_cache(_MOST_CACHED)(lambda id: self.of(UserCaller(id)))
        self._of_address = lru_cache(_MOST_CACHED)(lambda text: self.of(AddressCaller(text)))

    def of(self, caller: Caller, key_digest: bytes | None = None) -> Identity:
        """Raises CannotDecide if the caller's plan does not exist."""
        policy = self.policy
        who = policy.who(caller)
        is_secret = who in self._secret
        name = secret_name(caller, who) if is_secret else readable_name(caller, who)
        own = None if caller.limits is None else self._own_limits(caller, name)
        customer = policy.customers.get(who)
        if customer is not None:
            if (override := policy.overrides.get(who)) is not None:
                own = replace(own or OwnLimits({}), override=override, chosen={})
            if customer.attrs and caller is not customer:
                caller = replace(caller, attrs={**customer.attrs, **(caller.attrs or {})})
        elif is_secret and not self.has_quotas and caller.limits is None:
            # A quota keeps its name, which a top-up from a process that has seen no request uses.
            who = name
        plan = self._plan(caller, customer)
        return Identity(caller, who, name, plan, own, key_digest, self._token)

    def of_request(self, request: RequestView) -> Identity:
        """By the policy alone: the first known API key, else the user, else the address."""
        for key in request.presented_keys():
            if identity := self._customers_by_key.get(key) or self._of_new_key(key):
                return identity
        return self._of_user_or_address(request)

    def may_be_guessing(self, request: RequestView) -> bool:
        """Whether the request's key must be rationed before it is compared with the policy's."""
        if not self.policy.api_keys or self.policy.identity.api_key_plan:
            return False
        key = request.presented_key()
        return key is not None and key not in self._customers_by_key

    def _of_user_or_address(self, request: RequestView) -> Identity:
        if (user := request.user) is not None:
            self.has_users = True
            return self._of_user(user)
        request.check_is_anonymous()
        return self.of_address(request)

    def of_address(self, request: RequestView) -> Identity:
        return self._of_address(request.client_address().text or NO_ADDRESS)

    def of_hooks_answer(
        self, caller: Caller, request: RequestView, key_digest: bytes | None = None
    ) -> Identity:
        """A hook may have made the id out of the request's API key, which is never shown."""
        self.note_keys(caller, request.api_keys())
        return self.of(caller, key_digest)

    def note_keys(self, caller: Caller, api_keys: Iterable[str]) -> None:
        """Remember it if the caller's id holds one of these."""
        for key in api_keys:
            if key == caller.id or (len(key) >= _SHORTEST_KEY_IN_AN_ID and key in caller.id):
                self._secret.put(self.policy.who(caller), True)

    async def ask_hooks(
        self, io: IO, request: RequestView, identify: Identify | None, lookups: Lookups
    ) -> Identity:
        """As `of_request`, with the hooks asked at their place in the order, and guesses rationed.

        Raises TurnedAway or CannotDecide.
        """
        if identify is not None:
            try:
                answer = await awaited(io, "identify", request.call_hook(identify, request))
                caller = checked_caller("identify", answer)
            except Exception as error:
                self._log.failure("identify", error, *request.api_keys())
            else:
                if caller is not None:
                    return self.of_hooks_answer(caller, request)
        if not (lookups.has_hook or self.may_be_guessing(request)):
            return self.of_request(request)

        turned_away = None
        for key in request.presented_keys():
            try:
                if identity := await self.of_key(io, key, request, lookups):
                    return identity
            except TurnedAway as refusal:
                turned_away = refusal
        if turned_away is None:
            return self.of_request(request)
        if request.user is None:  # a user's "key" is most likely the token that signed them in
            raise turned_away
        return self._of_user_or_address(request)

    async def of_key(
        self, io: IO, key: bytes, request: RequestView, lookups: Lookups
    ) -> Identity | None:
        """The key's owner, according to the policy or `lookup`."""
        if identity := self._customers_by_key.get(key):
            return identity
        digest = sha256(key).digest()
        if digest in self.policy.api_keys:
            await lookups.check_ration(io, request, self.policy)
            return self._of_new_key(key)
        found = await lookups.answer(io, key, digest, request, self.policy)
        if found.caller is None:
            return None
        if found.identity is None or found.identity.policy_token is not self._token:
            found.identity = self.of_hooks_answer(found.caller, request, digest)
        return found.identity

    def _of_new_key(self, key: bytes) -> Identity | None:
        digest = sha256(key).digest()
        if (customer := self.policy.api_keys.get(digest)) is not None:
            return self._customers_by_key.setdefault(key, self.of(customer, digest))
        return self._of_verified_key(digest) if self.policy.identity.api_key_plan else None

    def _for_verified_key(self, digest: bytes) -> Identity:
        return self.of(KeyCaller(short_digest(digest), self.policy.identity.api_key_plan), digest)

    def _own_limits(self, caller: Caller, name: str) -> OwnLimits:
        limits, problems = self._caller_limits.compile(caller.limits)
        for topic, problem in problems.items():
            message = "%s has a limit that cannot be used, so requests under it get 503: %s"
            self._log.sparingly((message, topic), logging.ERROR, message, name, problem)
        return limits

    def _plan(self, caller: Caller, customer: Caller | None) -> str | None:
        policy = self.policy
        if not caller.plan or not policy.plans:
            if type(caller) is AddressCaller:
                return policy.default_plan
            return (customer and customer.plan) or policy.identity.user_plan
        if (plan := policy.plan_named(caller.plan)) is None:
            fix = suggest(caller.plan, policy.plans)
            problem = f"a caller has the unknown plan {caller.plan!r:.60}; {fix}"
            self._log.sparingly("unknown plan", logging.ERROR, "%s. They get 503", problem)
            raise CannotDecide(problem)
        return plan


def _has_quotas(policy: Policy) -> bool:
    names = (*policy.plans, *policy.limits)
    return any(x.algorithm.follows_calendar for name in names for x in policy.limits_named(name))
