"""Who is calling, and what a policy knows about them.

The sources are tried in this order: the `identify` hook, each API key (in `[customers]`, then
through `lookup`, then as a gateway's), the signed-in user, and last the client's address.
"""

import logging
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from typing import Any, Final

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
from ..policy.caller_limits import CallerLimits
from ..policy.model import Override, OwnLimits, Policy, quotas_in
from ..runtime.cache import BoundedCache
from ..runtime.io import IO
from ..runtime.log import Log
from .addresses import MOST_ADDRESSES
from .guesses import TurnedAway
from .hooks import Identify, awaited, checked_caller
from .lookups import MOST_ANSWERS, Lookups
from .request import HEADER_SOURCES, RequestView, key_in, key_text

_MOST_CACHED: Final = 16_384
# Shorter text may be part of an id by chance, or be sent to hide that id.
_SHORTEST_KEY_IN_AN_ID: Final = 12
_KEY_IN_A_QUOTAS_NAME: Final = (
    "a hook gave a Caller whose id holds their API key, and a quota is stored under its caller's "
    "id; give each account an id that is no secret"
)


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
    # What admission has worked out for this caller's routes, kept for as long as the caller is.
    demands: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)


@dataclass(slots=True)
class Seen:
    """What this process's requests have shown about their callers. It outlasts a reload."""

    # Whether any was a signed-in user, and whether any was named by a hook or by `limit_by`.
    users: bool = False
    named_callers: bool = False
    # The digests of the listed keys that have been accepted, which are no longer guesses.
    listed_keys: set[bytes] = field(default_factory=set)
    # The stored names of callers whose id holds their API key.
    secret_ids: BoundedCache[str, bool] = field(default_factory=lambda: BoundedCache(MOST_ANSWERS))


class Identities:
    """For one policy. They are cached, since building one takes longer than charging it."""

    def __init__(self, policy: Policy, log: Log, seen: Seen | None = None) -> None:
        self.policy = policy
        self.seen = seen or Seen()
        self.has_quotas = bool(quotas_in(policy.all_limits()))
        self._log = log
        self._caller_limits = CallerLimits(policy, log)
        self._knows_keys = bool(policy.api_keys or policy.identity.api_key_plan)

        # For each header that is tried before any query or cookie: customers by its whole line.
        self._by_header_line: list[tuple[str, bytes, BoundedCache[bytes, Identity]]] = []
        for kind, name in policy.identity.key_sources if policy.api_keys else ():
            if kind not in HEADER_SOURCES:
                break
            self._by_header_line.append((kind, name, BoundedCache(_MOST_CACHED)))
        self._by_listed_key: dict[bytes, Identity] = {}
        # By the key's digest: the `Caller` that `lookup` gave, and the identity made from it.
        self._looked_up: BoundedCache[bytes, tuple[Caller, Identity]] = BoundedCache(MOST_ANSWERS)
        self._of_gateway_key = lru_cache(_MOST_CACHED)(self._for_gateway_key)
        self._of_user = lru_cache(_MOST_CACHED)(lambda id: self.of(UserCaller(id)))
        self._of_address = lru_cache(MOST_ADDRESSES)(lambda text: self.of(AddressCaller(text)))

    @property
    def has_users(self) -> bool:
        """Whether a bare id may mean a signed-in user."""
        return self.seen.users or self.policy.identity.has_user_plan

    def of_plain_request(self, request: RequestView) -> Identity | None:
        """For a limiter with no hook to ask. None if a key may be a guess, for `ask_hooks`."""
        for _, name, customers in self._by_header_line:
            if (line := request.header(name)) is not None:
                if (identity := customers.get(line)) is not None:
                    return identity
                break
        return None if self._may_be_guessing(request) else self.of_request(request)

    def of_request(self, request: RequestView) -> Identity:
        """By the policy alone, and with no ration on guesses."""
        for key in request.presented_keys() if self._knows_keys else ():
            digest = sha256(key).digest()
            if digest in self.policy.api_keys:
                return self._of_listed_key(key, digest, request)
            if self.policy.identity.api_key_plan:
                return self._of_gateway_key(digest)
        return self._of_user_or_address(request)

    async def ask_hooks(
        self, io: IO, request: RequestView, identify: Identify | None, lookups: Lookups
    ) -> Identity:
        """From every source, with guesses rationed. Raises TurnedAway or CannotDecide."""
        if identify is not None:
            try:
                answer = await awaited(io, "identify", request.call_hook(identify, request))
                caller = checked_caller("identify", answer)
            except Exception as error:
                self._log.failure("identify", error, *request.api_keys())
            else:
                if caller is not None:
                    return self.of_hooks_answer(caller, request)
        if not (lookups.has_hook or self._may_be_guessing(request)):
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
        digest = sha256(key).digest()
        if digest in self.policy.api_keys:
            if digest not in self.seen.listed_keys:
                await lookups.check_ration(io, request, self.policy)
            return self._of_listed_key(key, digest, request)
        caller = await lookups.find(io, key, digest, request, self.policy)
        if caller is None:
            return None
        made_from, identity = self._looked_up.get(digest, (None, None))
        if made_from is not caller:
            self.note_keys(caller, [key_text(key)])
            _, identity = self._looked_up.put(digest, (caller, self.of(caller, digest)))
        return identity

    def of_hooks_answer(self, caller: Caller, request: RequestView) -> Identity:
        """For the caller that `identify` or `limit_by` has named."""
        self.seen.named_callers = True
        self.note_keys(caller, request.api_keys())
        return self.of(caller)

    def of_address(self, request: RequestView) -> Identity:
        return self._of_address(request.client_address().text or NO_ADDRESS)

    def of(self, caller: Caller, key_digest: bytes | None = None) -> Identity:
        """Raises CannotDecide if the caller's plan does not exist."""
        policy = self.policy
        who = policy.who(caller)
        is_secret = who in self.seen.secret_ids
        name = secret_name(caller, who) if is_secret else readable_name(caller, who)
        override = policy.overrides.get(who)
        own = None if caller.limits is None else self._own_limits(caller, name, override)
        customer = policy.customers.get(who)
        if customer is not None:
            if override is not None:
                own = replace(own or OwnLimits({}), override=override)
            if customer.attrs and caller is not customer:
                caller = replace(caller, attrs={**customer.attrs, **(caller.attrs or {})})
        elif is_secret and who != name:
            # Only a process that has seen the key knows that the id is secret. A quota must have
            # one name in every process, or its usage would be split and a top-up lost.
            if self.has_quotas or _has_own_quota(own):
                self._log.once(_KEY_IN_A_QUOTAS_NAME, logging.WARNING, _KEY_IN_A_QUOTAS_NAME)
            else:
                who = name
        return Identity(caller, who, name, self._plan(caller, customer), own, key_digest)

    def note_keys(self, caller: Caller, api_keys: Iterable[str]) -> None:
        """A hook may have made the caller's id out of one of these, which are never shown."""
        for key in api_keys:
            if key == caller.id or (len(key) >= _SHORTEST_KEY_IN_AN_ID and key in caller.id):
                self.seen.secret_ids.put(self.policy.who(caller), True)

    def _may_be_guessing(self, request: RequestView) -> bool:
        """Whether the request's key must be rationed before it is compared with the policy's."""
        if not self.policy.api_keys or self.policy.identity.api_key_plan:
            return False
        key = request.presented_key()
        return key is not None and sha256(key).digest() not in self.seen.listed_keys

    def _of_listed_key(self, key: bytes, digest: bytes, request: RequestView) -> Identity:
        if (identity := self._by_listed_key.get(digest)) is None:
            identity = self._by_listed_key[digest] = self.of(self.policy.api_keys[digest], digest)
            self.seen.listed_keys.add(digest)
        for kind, name, customers in self._by_header_line:
            line = request.header(name)
            if line is not None and line not in customers and key_in(kind, line) == key:
                customers.put(line, identity)
        return identity

    def _for_gateway_key(self, digest: bytes) -> Identity:
        return self.of(KeyCaller(short_digest(digest), self.policy.identity.api_key_plan), digest)

    def _of_user_or_address(self, request: RequestView) -> Identity:
        if (user := request.user) is not None:
            self.seen.users = True
            return self._of_user(user)
        request.check_is_anonymous()
        return self.of_address(request)

    def _own_limits(self, caller: Caller, name: str, override: Override | None) -> OwnLimits:
        limits = self._caller_limits.compile(caller.limits, override)
        for topic, problem in limits.problems.items():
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


def _has_own_quota(own: OwnLimits | None) -> bool:
    return own is not None and any(quotas_in(x.variants()) for x in own.by_name.values())
