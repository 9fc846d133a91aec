"""Which caller a command means, from KEY, `--ip`, `--user` or `--api-key`.

Every command reads them through `Subject`. KEY may be a name as `top`, `bans` and the log print
it, such as `user:ann`, or a bare address. Any other text is an id, or the value of a `per`.
"""

import asyncio
import getpass
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import webencodings
from typer import Argument, Option

from ..admission.engine import Engine
from ..calls.budgets import Budgets, budgets_of, is_in_use, key_is_a_value
from ..core.address import parse_address
from ..core.caller import (
    EVERYONE,
    LONGEST_API_KEY,
    AddressCaller,
    Caller,
    DigestCaller,
    KeyCaller,
    api_key_digest,
    caller_named,
    readable_name,
    short_digest,
)
from ..core.limit import PER_ALL, PER_CALLER, Limit
from ..core.step import Op
from ..policy.caller_limits import CallerLimits
from ..policy.files import PARSERS
from ..policy.model import Policy
from ..runtime.io import ASYNCIO, BLOCKING, run_blocking
from ..runtime.log import Log
from .arguments import (
    AppFolder,
    PolicyOptions,
    Prefix,
    Store,
    check_limit_name,
    check_plan,
    checked_address,
    import_limiter,
    running_user_code,
)
from .connection import live_engine
from .output import Misuse, Report

PolicyAndKey = Annotated[
    list[str] | None,
    Argument(
        metavar="POLICY [KEY]",
        help="A policy file, unless --app is given; and a name from top, or a caller's id.",
    ),
]
_NO_ACCOUNT = (
    "the app's account hook knows nobody with that id; check it, or for an API key give --api-key"
)
_READ_AS_NAME = "KEY was read as a name; if your app uses it as an id, give id:{}"
_READ_AS_KEY = (
    "KEY was read as it stands, since direct calls have spent under it; for a user give --user X, "
    "and for an address --ip X"
)


@dataclass
class CallerOptions:
    """What may take the place of KEY, and of POLICY."""

    ip: Annotated[
        str | None, Option("--ip", metavar="ADDRESS", help="An address, in place of KEY.")
    ] = None
    user: Annotated[
        str | None, Option("--user", metavar="ID", help="An authenticated user, in place of KEY.")
    ] = None
    by_api_key: Annotated[
        bool, Option("--api-key", help="Read an API key from standard input, in place of KEY.")
    ] = False
    app: Annotated[
        str | None,
        Option(metavar="MODULE:LIMITER", help="Use this limiter and its hooks in place of POLICY."),
    ] = None
    folder: AppFolder = "."
    store: Store = None
    prefix: Prefix = None

    @property
    def replaces_key(self) -> bool:
        return self.ip is not None or self.user is not None or self.by_api_key


@dataclass
class HookOptions:
    """What the app's hooks would say of the caller."""

    plan: Annotated[
        str | None, Option("--plan", metavar="PLAN", help="The plan that a hook would give.")
    ] = None
    attr: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="As in Caller.attrs. May be repeated.")
    ] = None
    limit: Annotated[
        list[str] | None,
        Option(metavar="NAME=LIMIT", help="As in Caller.limits: rates or JSON. May be repeated."),
    ] = None

    def read(self, policy: Policy, id: str = "") -> Caller:
        """Where a server would log a bad value and go on, a command stops."""
        check_plan(self.plan, policy)
        attrs = _pairs("--attr", self.attr, "since=2025-01-31")
        own = _pairs("--limit", self.limit, "pro=5000/month")
        try:
            own |= {name: json.loads(text) for name, text in own.items() if text[0] in '[{"'}
        except (ValueError, RecursionError) as error:
            raise Misuse(f"--limit: the value starts like JSON, but is not: {error}") from None
        if problems := CallerLimits(policy, Log()).compile(own).problems:
            raise Misuse(*(f"--limit: {problem}" for problem in problems.values()))
        return Caller(id, self.plan, attrs or None, own or None)


def _pairs(option: str, texts: Sequence[str] | None, example: str) -> dict[str, Any]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise Misuse(f"{option}: expected a name and a value, as in {option} {example}")
        if name in pairs:
            raise Misuse(f"{option}: {name!r:.60} is given twice; give it once")
        pairs[name] = value
    return pairs


class Subject:
    """The caller whom a command is about.

    The constructor takes POLICY from the command's words. The command takes what is its own, such
    as NAME, and `reach` reads the rest as KEY. That sets `caller`, `is_text` and `identity`.
    """

    def __init__(self, words: Sequence[str] | None, options: CallerOptions) -> None:
        self.words, self._options = list(words or ()), options
        # The plan or named limit, if the command is about only one.
        self.name: str | None = None
        self.app = None
        if options.app is None:
            if not self.words:
                raise Misuse("give a policy file as POLICY, or the app's limiter with --app")
            self.policy = PolicyOptions(self.words.pop(0), options.store, options.prefix).load()
            return
        if options.store is not None or options.prefix is not None:
            raise Misuse(
                "--app uses that limiter's own store and prefix; drop --store and --prefix"
            )
        self.app = import_limiter(options.app, options.folder)
        self.policy, first = self.app.policy, Path(*self.words[:1])
        if first.suffix.lower() in PARSERS and first.is_file():
            if first.resolve() != Path(self.policy.source).resolve():
                raise Misuse(f"{options.app} does not read {first}; with --app, leave POLICY out")
            del self.words[0]

    @property
    def has_accounts(self) -> bool:
        return self.app is not None and self.app.hooks.account is not None

    @property
    def is_unlisted_id(self) -> bool:
        """Whether KEY is bare text that nobody has vouched for, which may be an API key."""
        is_id = self._is_bare and type(self.caller) is Caller
        return is_id and self.policy.who(self.caller) not in self.policy.customers

    @property
    def label(self) -> str:
        return "that key" if self.is_unlisted_id else name_of(self.caller, self.policy)

    def take_name(self, advice: str = "") -> str:
        if not self.words:
            raise Misuse(f"give a plan or a named limit as NAME{advice}")
        self.name = self.words.pop(0)
        check_limit_name(self.name, self.policy)
        return self.name

    def read_caller(self) -> None:
        """By the policy alone. An API key stands for itself, and not yet for its customer."""
        options, policy = self._options, self.policy
        if len(self.words) > 1:
            raise Misuse("too many arguments; put quotes around a value that has spaces")
        key = self.words[0] if self.words else None
        if [key, options.ip, options.user, options.by_api_key or None].count(None) != 3:
            raise Misuse("give exactly one of KEY, --ip ADDRESS, --user ID and --api-key")
        if "" in (key, options.user):
            raise Misuse("the id is empty; is a shell variable unset?")
        self._api_key, self._is_bare = None, False
        if options.by_api_key or (key and api_key_digest(key) in policy.api_keys):
            self._api_key = key or read_api_key()
            self.caller: Caller = KeyCaller(short_digest(api_key_digest(self._api_key)))
        elif options.user:
            self.caller = Caller.from_user(options.user)
        elif key is None:
            self.caller = Caller.from_ip(checked_address(options.ip or ""))
        else:
            named = _caller_named(key, policy) if self._may_be_name(key) else None
            self.caller, self._is_bare = named or Caller(key), named is None
        # A plain id is text, which can also stand for the value of a `per`, as in a direct call.
        self.is_text = type(self.caller) is Caller

    def _may_be_name(self, key: str) -> bool:
        """Under limits that are kept for each value of a header, say, KEY is that value."""
        limits = self._limits()
        return key.startswith("id:") or not limits or any(":" not in x.per for x in limits)

    def _limits(self) -> list[Limit]:
        return self.policy.limits_named(self.name) if self.name else []

    @contextmanager
    def reach(
        self,
        report: Report,
        hook_options: HookOptions,
        *,
        may_be_any_key: bool = False,
        prefers_calls_key: bool = False,
    ) -> Iterator[Engine]:
        """The live store, with `identity` set to the one whose budgets are meant.

        With `may_be_any_key`, an id that the app does not know is a direct call's key.
        With `prefers_calls_key`, so is a KEY such as `user:42` that direct calls have spent under.
        """
        stated = self._stated = hook_options.read(self.policy)
        if stated.plan and self.name in self.policy.plans:
            raise Misuse(f"--plan is for a named limit, and {self.name!r} is a plan itself")
        self.read_caller()
        with live_engine(self.policy, self.app) as self._engine:
            if self.words and not self._is_bare and not self._api_key:
                key = self.words[0]
                if prefers_calls_key and self._has_spent(key):
                    self.caller, self.is_text, self._is_bare = Caller(key), True, True
                    report.notes.append(_READ_AS_KEY)
                elif parse_address(key):
                    report.notes.append(_READ_AS_NAME.format(key))
            self.ask_app(self._engine, may_be_any_key=may_be_any_key)
            digest = api_key_digest(self._api_key) if self._api_key else None
            caller = self.caller = self._payer(digest)
            attrs = {**(caller.attrs or {}), **(stated.attrs or {})} or None
            plan, limits = stated.plan or caller.plan, stated.limits or caller.limits
            caller = replace(caller, plan=plan, attrs=attrs, limits=limits)
            self.identity = self._engine.started_identities().of(caller, digest)
            yield self._engine

    def _has_spent(self, key: str) -> bool:
        """Whether direct calls with this very key have a budget of their own in use."""
        if self.name is None:
            return False
        budgets = budgets_of(self._engine, self.name, key)
        limits = tuple(x for x in budgets.checklist.limits if not x.needs_anchor)
        charges = [*budgets.charges(limits), *budgets.as_secret().charges(limits)]
        own = {x.budget_id: x for x in charges if x.who != EVERYONE and not x.who.startswith("ip:")}
        step = self._engine.started().store.step
        return bool(own) and any(
            map(is_in_use, run_blocking(step(BLOCKING, Op.PEEK, [*own.values()])).verdicts)
        )

    def ask_app(self, engine: Engine, *, may_be_any_key: bool = False) -> None:
        """Take the caller that `lookup` gives for an API key, or `account` for an id."""
        policy, lookups, key = self.policy, engine.started().lookups, self._api_key
        if key and engine.hooks.lookup and api_key_digest(key) not in policy.api_keys:
            hook, asking = "lookup", lookups.owner_of(ASYNCIO, key)
        elif self.is_text and engine.hooks.account and not key_is_a_value(self._limits()):
            hook, asking = "account", lookups.account_of(ASYNCIO, self.caller.id, policy)
        else:
            return
        with running_user_code(f"the caller from the app's {hook}"):
            caller = asyncio.run(asking)
        if caller is not None:
            self.caller, self.is_text, self._is_bare = caller, False, False
        elif self.is_text and not may_be_any_key:
            who = policy.who(self.caller)
            if who != EVERYONE and who not in policy.customers:
                raise Misuse(_NO_ACCOUNT)

    def _payer(self, key_digest: bytes | None) -> Caller:
        """From an API key to whoever's budgets its requests spend."""
        caller, plan = self.caller, self.policy.identity.api_key_plan
        if type(caller) is DigestCaller:
            raise Misuse("this name is only a digest of an id; give the id itself, or --user ID")
        if type(caller) is not KeyCaller:
            return caller
        if customer := self.policy.api_keys.get(key_digest or b""):
            return customer
        if not plan and key_digest is None:
            raise Misuse("this name is an API key's; give the id of the caller who owns the key")
        if not plan and all(limit.per != "api_key" for limit in self._limits()):
            raise Misuse(
                "the policy does not list this API key; give the caller's id that the app's lookup "
                "returns for it as KEY"
            )
        return KeyCaller(caller.id, plan)

    def budgets(self, name: str) -> Budgets:
        """As a direct call has them. With attributes, KEY is a caller and no `per`'s value."""
        key = self.caller.id if self.is_text and not self._stated.attrs else self.caller
        return budgets_of(self._engine, name, key, identity=self.identity)

    def budgets_of_requests(self, name: str) -> Budgets:
        budgets = self.budgets(name)
        return budgets if budgets.values is None else budgets.with_any_per()


def name_of(caller: Caller, policy: Policy) -> str:
    return readable_name(caller, policy.who(caller))


def _caller_named(key: str, policy: Policy) -> Caller | None:
    """The caller, if KEY is a name or a bare address."""
    kind, colon, rest = key.partition(":")
    if colon and kind in ("id", "user", "key"):
        if not rest:
            raise Misuse(f"KEY has nothing after '{kind}:'; is a shell variable unset?")
        caller = caller_named(key)
    elif colon and kind == "ip":
        address, slash, length = rest.partition("/")
        if not parse_address(address):
            raise Misuse("KEY: expected an address after 'ip:', as in ip:203.0.113.7")
        if not policy.who(caller := Caller.from_ip(address)).endswith(slash + length):
            raise Misuse(
                "KEY is a network, and not one caller; to block a network, use identity.deny"
            )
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


def read_api_key() -> str:
    """Read a key from standard input. An argument would show in shell history and in `ps`."""
    try:
        if sys.stdin is None:
            text = ""
        elif sys.stdin.isatty():
            text = getpass.getpass("API key: ")
        else:
            given = sys.stdin.buffer.read(8 * LONGEST_API_KEY)
            text, _ = webencodings.decode(given, "utf-8", errors="strict")
        key = text.encode().strip()  # as the middleware strips it
    except UnicodeError:
        raise Misuse("the key is not UTF-8 text") from None
    if not key:
        raise Misuse("no key was given; send it to standard input")
    if len(key.splitlines()) > 1:
        raise Misuse("standard input has several lines; give one key at a time")
    if len(key) > LONGEST_API_KEY:
        raise Misuse(f"the key is longer than {LONGEST_API_KEY} bytes, so it would never match")
    return key.decode()


def mismatches(budgets: Budgets, limits: Sequence[Limit]) -> Iterator[str]:
    """Where the caller is not the kind of thing that a limit is kept for."""
    caller, values = budgets.identity.caller, budgets.values or {}
    is_address = type(caller) is AddressCaller or (values and parse_address(caller.id))
    # KEY can be the value of only one `per`.
    is_mixed = len({limit.per for limit in limits}) > 1
    for limit in limits:
        if limit.per == "ip":
            if not is_address:
                yield f"{limit.rate} is kept for each address; give --ip to reach it"
        elif limit.per == "api_key":
            if not is_address and not budgets.identity.key_digest:
                yield f"{limit.rate} is kept for each API key; give --api-key to reach it"
        elif limit.per not in (PER_CALLER, PER_ALL) and (
            is_mixed if limit.per in values else not budgets.caller_decides(limit.per)
        ):
            yield f"{limit.rate} is kept for each {limit.per}; give that value as KEY"


def anchor_problems(caller: Caller, limits: Iterable[Limit]) -> Iterator[str]:
    for limit in limits:
        value = (caller.attrs or {}).get(limit.anchor or "")
        if limit.schedule is not None and value not in (None, ""):
            try:
                limit.schedule.anchored(value)
            except ValueError as error:
                yield f"{limit.rate} counts from caller.{limit.anchor}, but {error}"


def check_anchors(caller: Caller, limits: Iterable[Limit]) -> None:
    if problems := list(anchor_problems(caller, limits)):
        raise Misuse(*problems)


def missing_anchors(caller: Caller, limits: Iterable[Limit]) -> list[str]:
    """The attributes that these quotas count from, and that the caller lacks."""
    attrs = caller.attrs or {}
    return sorted({x.anchor for x in limits if x.anchor and attrs.get(x.anchor) in (None, "")})
