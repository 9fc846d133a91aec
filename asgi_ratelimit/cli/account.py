"""What an app's hooks would say about a caller, given as `--attr` and `--limit`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

from ..core.caller import Caller
from ..policy.model import Limits, Policy
from ..runtime.log import Log
from .failures import Misuse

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


@dataclass(frozen=True)
class Account:
    attrs: dict[str, str] | None = None
    limits: dict[str, Any] | None = None

    def applied_to(self, caller: Caller) -> Caller:
        if self.attrs is None and self.limits is None:
            return caller
        attrs = {**(caller.attrs or {}), **(self.attrs or {})}
        return replace(caller, attrs=attrs or None, limits=self.limits)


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
