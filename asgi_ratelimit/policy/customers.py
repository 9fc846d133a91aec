"""Compiling `[customers]`. No message here shows an API key."""

import re
from collections.abc import Mapping
from typing import Any

from ..core.caller import LONGEST_API_KEY, Caller, api_key_digest, stored_name
from ..core.errors import suggest
from .limits import LimitCompiler
from .model import Override
from .problems import inside
from .schema import CustomerTable


def key_digest(text: str) -> bytes:
    """The digest of a key as a policy gives it: in the clear, or already as `sha256:HEX`."""
    if text[:7].lower() != "sha256:":
        if len(text) > LONGEST_API_KEY:
            raise ValueError(f"longer than {LONGEST_API_KEY} characters, so it would never match")
        return api_key_digest(text)
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text[7:].strip()):
        raise ValueError("'sha256:' needs 64 hex digits; `asgi-ratelimit hash-key` prints them")
    return bytes.fromhex(text[7:].strip())


class Customers:
    def __init__(self, tables: Mapping[str, Any], compiler: LimitCompiler) -> None:
        self.callers: dict[str, Caller] = {}
        self.api_keys: dict[bytes, Caller] = {}
        self.overrides: dict[str, Override] = {}
        self._compiler = compiler
        self._problems = compiler.problems
        # Many customers share a few overrides, and compiling each anew would slow the load.
        self._compiled: dict[tuple[str | None, str], Override] = {}
        for id, value in tables.items():
            self._add(inside("customers", id), id, value)

    def _add(self, place: str, id: str, value: Any) -> None:
        table = self._problems.table(place, CustomerTable, value)
        if table.plan is not None and table.plan not in self._compiler.plan_names:
            fix = suggest(table.plan, self._compiler.plan_names)
            self._problems.add(f"{place}.plan", f"unknown plan {table.plan!r:.60}; {fix}")
        caller = Caller(id, table.plan, table.attrs)
        who = stored_name(caller)
        self.callers[who] = caller
        for index, key in enumerate(table.api_keys):
            if key:  # an empty one is an optional variable that was left unset
                self._add_key(f"{place}.api_keys[{index}]", key, caller)
        if table.override is not None:
            same = (table.plan, repr(table.override))
            if same not in self._compiled:
                limits = self._compiler.plan(f"{place}.override", table.plan or "", table.override)
                self._compiled[same] = Override(table.plan, limits)
            self.overrides[who] = self._compiled[same]

    def _add_key(self, place: str, key: str, caller: Caller) -> None:
        digest = self._problems.parse(place, key_digest, key, None)
        if digest is not None and (owner := self.api_keys.setdefault(digest, caller)) is not caller:
            self._problems.add(
                place,
                f"this API key also belongs to {inside('customers', owner.id)}; "
                "give each customer keys of their own",
            )
