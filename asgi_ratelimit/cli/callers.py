"""Which caller a command means, from KEY, `--ip`, `--user`, `--api-key`, `--attr` and `--limit`.

KEY may be a name as `top`, `bans` and the log print it, such as `user:ann`. `read_caller` reads
the words. `as_known_to_app` then asks the app's hooks, and `as_payer` goes from an API key to its
customer, which a ban does not.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..admission.engine import Engine
from ..calls.budgets import Budgets, budgets_of, checklist_of_call, follows_caller
from ..core.address import parse_address
from ..core.caller import (
    EVERYONE,
    AddressCaller,
    Caller,
    DigestCaller,
    KeyCaller,
    api_key_digest,
    caller_named,
    readable_name,
    short_digest,
)
from ..core.limit import PER_ALL, PER_CALLER
from ..identity.callers import Identity
from ..limiter import Limiter, engine_of
from ..policy.model import Limits, Policy
from ..runtime.io import ASYNCIO
from ..runtime.log import Log
from .arguments import (
    check_plan,
    checked_address,
    engines_in,
    import_object,
    load_policy,
    running_user_code,
)
from .authoring import read_api_key
from .connection import live_engine
from .output import Misuse, is_listed_key

Attrs = Annotated[
    list[str] | None,
    typer.Option("--attr", metavar="NAME=VALUE", help="As in Caller.attrs. May be repeated."),
]
OwnLimitTexts = Annotated[
    list[str] | None,
    typer.Option(
        "--limit", metavar="NAME=LIMIT", help="As in Caller.limits: rates or JSON. May be repeated."
    ),
]
Key = Annotated[
    str | None,
    typer.Argument(metavar="[KEY]", help="A caller's id, or the value of the limit's 'per'."),
]
Address = Annotated[
    str | None, typer.Option("--ip", metavar="ADDRESS", help="An address, in place of KEY.")
]
User = Annotated[
    str | None, typer.Option("--user", metavar="ID", help="An authenticated user, in place of KEY.")
]
ByApiKey = Annotated[
    bool, typer.Option("--api-key", help="Read an API key from standard input, in place of KEY.")
]
HookPlan = Annotated[
    str | None, typer.Option("--plan", metavar="PLAN", help="The plan that a hook would give.")
]
VariantPlan = Annotated[
    str | None,
    typer.Option("--plan", metavar="PLAN", help="The caller's, for a limit that varies by it."),
]
_AS_LOGGED = {"id": "X", "ip": "--ip X", "user": "--user X"}


def name_of(caller: Caller, policy: Policy) -> str:
    return readable_name(caller, policy.who(caller))


def named_caller(key: str, policy: Policy) -> Caller | None:
    """The caller, if KEY is such a name or a bare address."""
    kind, colon, rest = key.partition(":")
    if colon and kind in ("id", "user", "key"):
        if not rest:
            raise Misuse(f"KEY has nothing after '{kind}:'; is a shell variable unset?")
        caller = caller_named(key)
    elif colon and kind == "ip":
        caller = _address_named(rest, policy)
    elif parse_address(key):
        caller = Caller.from_ip(key)
    else:
        return None
    if policy.who(Caller(key)) in policy.customers:
        raise Misuse(
            f"KEY is both a customer's id and another caller's name; for the customer, give "
            f"{name_of(Caller(key), policy)}, and for the other, --user ID, --ip ADDRESS or the id"
        )
    return caller


def _address_named(text: str, policy: Policy) -> Caller:
    address, slash, _ = text.partition("/")
    if not parse_address(address):
        raise Misuse("KEY: expected an address after 'ip:', as in ip:203.0.113.7")
    caller = Caller.from_ip(address)
    if slash and not policy.who(caller).endswith(text.removeprefix(address)):
        raise Misuse("KEY is a network, and not one caller; to block a network, use identity.deny")
    return caller


@dataclass(frozen=True)
class Account:
    attrs: dict[str, str] | None = None
    limits: dict[str, Any] | None = None

    def applied_to(self, caller: Caller) -> Caller:
        if self.attrs is None and self.limits is None:
            return caller
        attrs = {**(caller.attrs or {}), **(self.attrs or {})}
        return replace(caller, attrs=attrs or None, limits=self.limits or caller.limits)


def read_account(
    policy: Policy, attrs: Sequence[str] | None, limits: Sequence[str] | None
) -> Account:
    """Where a server would log a bad value and go on, a command stops."""
    from ..policy.caller_limits import CallerLimits  # pydantic would slow `--help`

    values = _pairs("--attr", attrs, "since=2025-01-31")
    own = {
        name: _limit_value(text)
        for name, text in _pairs("--limit", limits, "pro=5000/month").items()
    }
    if problems := CallerLimits(policy, Log()).compile(own).problems:
        raise Misuse(*(f"--limit: {problem}" for problem in problems.values()))
    return Account(values or None, own or None)


def anchor_problems(caller: Caller, limits: Limits) -> Iterator[str]:
    for limit in limits:
        value = (caller.attrs or {}).get(limit.anchor or "")
        if limit.schedule is not None and value not in (None, ""):
            try:
                limit.schedule.anchored(value)
            except ValueError as error:
                yield f"{limit.rate} counts from caller.{limit.anchor}, but {error}"


def check_anchors(caller: Caller, limits: Limits) -> None:
    if problems := dict.fromkeys(anchor_problems(caller, limits)):
        raise Misuse(*problems)


def missing_anchors(caller: Caller, limits: Limits) -> list[str]:
    """The attributes that these quotas count from, and that the caller lacks."""
    attrs = caller.attrs or {}
    return sorted({x.anchor for x in limits if x.anchor and attrs.get(x.anchor) in (None, "")})


def _pairs(option: str, texts: Sequence[str] | None, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise Misuse(f"{option}: expected a name and a value, as in {option} {example}")
        if name in pairs:
            raise Misuse(f"{option}: {name!r:.60} is given twice; give it once")
        pairs[name] = value
    return pairs


def _limit_value(text: str) -> Any:
    if not text.startswith(("[", "{", '"')):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Misuse(f"--limit: the value starts like JSON, but is not: {error}") from None


_NO_ACCOUNT = Account()


@dataclass(frozen=True)
class Owner:
    # As in a direct call.
    key: str | Caller
    # A KEY that the policy does not know is never repeated, since it may be an API key.
    label: str
    key_digest: bytes | None = None
    account: Account = _NO_ACCOUNT
    # KEY, if it was read as a name such as `user:ann`.
    typed_name: str | None = None
    # An API key whose customer has yet to be found.
    api_key: str | None = field(default=None, repr=False)

    def notes(self) -> Iterator[str]:
        """An app's own ids and keys may look like names."""
        if self.typed_name is not None and not isinstance(self.key, str):
            yield f"KEY was read as a name; if your app uses it as an id, give id:{self.typed_name}"

    def identity(self, engine: Engine, plan: str | None = None) -> Identity:
        caller = Caller(self.key) if isinstance(self.key, str) else self.key
        identity = engine.started_identities().of(self.account.applied_to(caller), self.key_digest)
        return replace(identity, plan=plan or identity.plan)

    def budgets(self, engine: Engine, name: str, plan: str | None = None) -> Budgets:
        """Reaches the budgets that the owner's requests are charged to."""
        budgets = self.budgets_of_call(engine, name, plan)
        if isinstance(self.key, str) and self.account.attrs is None:
            return budgets.with_any_per()
        return budgets

    def budgets_of_call(self, engine: Engine, name: str, plan: str | None) -> Budgets:
        """As a direct call has it. With attributes, KEY is a caller and no `per`'s value."""
        check_plan(plan, engine.policy)
        if plan is not None and name in engine.policy.plans:
            raise Misuse(f"--plan is for a named limit, and {name!r} is a plan itself")
        budgets = budgets_of(engine, name, self.key)
        identity = self.identity(engine, plan)
        checklist = checklist_of_call(engine.limit_set(budgets.policy, name, False), identity)
        values = budgets.values if self.account.attrs is None else None
        return Budgets(engine, budgets.policy, identity, checklist, values)

    def mismatches_of_caller(self, identity: Identity, limits: Limits) -> Iterator[str]:
        """As `mismatches`, where KEY can only be a caller's id."""
        yield from self.mismatches(tuple(x for x in limits if x.per in (PER_CALLER, "api_key")))
        for limit in limits:
            attribute = limit.per.removeprefix("caller.")
            if attribute != limit.per:
                if attribute not in (identity.caller.attrs or {}):
                    yield f"{limit.rate} is kept for each {attribute}; give --attr {attribute}=X"
            elif limit.per not in (PER_CALLER, PER_ALL, "api_key") and (
                limit.per != "ip" or type(self.key) is not AddressCaller
            ):
                yield f"{limit.rate} is kept for each {limit.per}, so use `peek` to see it"

    def mismatches(self, limits: Limits) -> Iterator[str]:
        """Where the owner is not the kind of thing that a limit is kept for."""
        key = self.key
        is_address = type(key) is AddressCaller or (isinstance(key, str) and parse_address(key))
        is_literal = isinstance(key, str) and self.typed_name is None
        kind, colon, _ = str(key).partition(":")
        if is_literal and colon and kind in _AS_LOGGED:
            yield f"KEY was read as it stands; for the log's {kind}:X, give {_AS_LOGGED[kind]}"
        for limit in limits:
            if limit.per == "ip" and not is_address:
                yield f"{limit.rate} is kept for each address; give --ip to reach it"
            elif limit.per == PER_CALLER and is_address and is_literal:
                yield "KEY was read as a caller's id; for an anonymous caller, give --ip"
            elif limit.per == "api_key" and not self.key_digest and not is_address:
                yield f"{limit.rate} is kept for each API key; give --api-key to reach it"
            elif limit.per.removeprefix("caller.") in (self.account.attrs or {}):
                continue
            elif limit.per not in (PER_CALLER, "ip", PER_ALL, "api_key") and (
                len({each.per for each in limits}) > 1 or not isinstance(key, str)
            ):
                yield f"{limit.rate} is kept for each {limit.per}; give that value as KEY"


def read_caller(
    policy: Policy,
    key: str | None,
    ip: str | None,
    user: str | None,
    by_api_key: bool,
    account: Account = _NO_ACCOUNT,
    *,
    is_literal: bool = False,
) -> Owner:
    """If it `is_literal`, KEY is read as `limiter.peek` reads it, even if it is `user:42`."""
    if [key is not None, ip is not None, user is not None, by_api_key].count(True) != 1:
        raise Misuse("give exactly one of KEY, --ip ADDRESS, --user ID and --api-key")
    if "" in (key, user):
        raise Misuse("the id is empty; is a shell variable unset?")
    if by_api_key or (key is not None and is_listed_key(key, policy)):
        digest = api_key_digest(api_key := key or read_api_key())
        of_key = KeyCaller(short_digest(digest))
        return Owner(of_key, policy.who(of_key), digest, account, api_key=api_key)
    if key is None:
        caller = Caller.from_user(user) if user else Caller.from_ip(checked_address(ip or ""))
        return Owner(caller, name_of(caller, policy), account=account)
    if not is_literal and (named := named_caller(key, policy)):
        # A plain id stays text, so that it can also stand for the value of a `per`.
        as_key = named.id if type(named) is Caller else named
        return Owner(as_key, name_of(named, policy), account=account, typed_name=key)
    who = policy.who(Caller(key))
    return Owner(key, who if who in policy.customers else "that key", account=account)


def as_known_to_app(
    owner: Owner, engine: Engine, name: str | None, *, may_be_any_key: bool = False
) -> Owner:
    """With the caller that `lookup` gives for an API key, or `account` for an id."""
    policy, lookups, key = engine.policy, engine.started().lookups, owner.key
    limits = policy.limits_named(name) if name else ()
    if owner.api_key and engine.hooks.lookup and owner.key_digest not in policy.api_keys:
        hook, asking = "lookup", lookups.owner_of(ASYNCIO, owner.api_key)
    elif isinstance(key, str) and engine.hooks.account:
        if limits and not any(map(follows_caller, limits)):  # KEY is a header's value, say
            return owner
        hook, asking = "account", lookups.account_of(ASYNCIO, key, policy)
    else:
        return owner
    with running_user_code(f"the caller from the app's {hook}"):
        caller = asyncio.run(asking)
    if caller is not None:
        return replace(
            owner, key=caller, label=name_of(caller, policy), typed_name=None, api_key=None
        )
    if isinstance(key, str) and not may_be_any_key:
        who = policy.who(Caller(key))
        if who != EVERYONE and who not in policy.customers:
            raise Misuse("the app's account hook knows nobody with that id; check it")
    return owner


def as_payer(owner: Owner, policy: Policy, name: str | None) -> Owner:
    """Whose budgets are meant. `name` is None for a command on all of a caller's limits."""
    key, plan = owner.key, policy.identity.api_key_plan
    if type(key) is DigestCaller:
        raise Misuse("this name is only a digest of an id; give the id itself, or --user ID")
    if type(key) is not KeyCaller:
        return owner
    if customer := policy.api_keys.get(owner.key_digest or b""):
        return replace(owner, key=customer, label=policy.who(customer), api_key=None)
    if not plan and owner.key_digest is None:
        raise Misuse("this name is an API key's; give the id of the caller who owns the key")
    if not plan and all(x.per != "api_key" for x in (policy.limits_named(name) if name else ())):
        raise Misuse(
            "the policy does not list this API key; give the caller's id that the app's lookup "
            "returns for it as KEY"
        )
    return replace(owner, key=KeyCaller(key.id, plan))


LimiterName = Annotated[
    str | None,
    typer.Option(
        "--app", metavar="MODULE:LIMITER", help="Use this limiter and its hooks in place of POLICY."
    ),
]
PolicyAndKey = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="POLICY [KEY]",
        help="A policy file, unless --app is given; and a name from top, or a caller's id.",
    ),
]
_POLICY_SUFFIXES = (".toml", ".json", ".yaml", ".yml")


@dataclass(frozen=True)
class Source:
    policy: Policy
    # Of the limiter that --app names.
    app: Engine | None

    @property
    def has_accounts(self) -> bool:
        return self.app is not None and self.app.hooks.account is not None

    @contextmanager
    def reach(
        self, owner: Owner, name: str | None, *, may_be_any_key: bool = False
    ) -> Iterator[tuple[Engine, Owner]]:
        """The live store, and whose budgets are meant under `name`, or under every name.

        With `may_be_any_key`, an id that the app does not know is a direct call's key.
        """
        if not (owner.api_key and self.app and self.app.hooks.lookup):
            owner = as_payer(owner, self.policy, name)  # a mistake is told without the store
        with live_engine(self.policy, self.app) as engine:
            owner = as_known_to_app(owner, engine, name, may_be_any_key=may_be_any_key)
            yield engine, as_payer(owner, self.policy, name)


def read_source(
    words: Sequence[str] | None, app: str | None, folder: str, store: str | None, prefix: str | None
) -> tuple[Source, list[str]]:
    """Also returns the words that follow POLICY. With --app, that may be left out."""
    words = list(words or ())
    if app is None:
        if not words:
            raise Misuse("give a policy file as POLICY, or the app's limiter with --app")
        return Source(load_policy(words[0], store, prefix), None), words[1:]
    if store is not None or prefix is not None:
        raise Misuse("--app uses that limiter's own store and prefix; drop --store and --prefix")
    engine = _import_limiter(app, folder)
    if words and words[0].lower().endswith(_POLICY_SUFFIXES) and Path(words[0]).is_file():
        if Path(words[0]).resolve() != Path(engine.policy.source).resolve():
            raise Misuse(f"{app} does not read {words[0]}; with --app, leave POLICY out")
        del words[0]
    return Source(engine.policy, engine), words


def only_key(words: Sequence[str]) -> str | None:
    """The message does not quote the other words, since one may be an API key."""
    if len(words) > 1:
        raise Misuse("too many arguments; put quotes around a value that has spaces")
    return words[0] if words else None


def _import_limiter(name: str, folder: str) -> Engine:
    found = import_object(name, folder, "MODULE:LIMITER, such as 'myapp.main:limiter'")
    if isinstance(found, Limiter):
        return engine_of(found)
    engines = engines_in(found) if callable(found) else []
    if len(engines) != 1:
        raise Misuse(
            f"{name} is a {type(found).__name__}, and not a Limiter or an app with just one; name "
            "the limiter, as in --app myapp.main:limiter"
        )
    return engines[0]
