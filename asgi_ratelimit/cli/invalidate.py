"""`invalidate`: having every worker look a caller up again."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from ..calls import accounts
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .arguments import AsJson, PolicyPath, PrefixOverride, StoreOverride, load_policy
from .connection import live_engine
from .failures import Misuse
from .output import Remarks, conclude, say
from .owner import User, choose_owner


def invalidate(
    path: PolicyPath,
    key: Annotated[
        str | None,
        typer.Argument(metavar="[KEY]", help="A caller's id, not an API key. Everyone by default."),
    ] = None,
    user: User = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Drop what the app's lookup has cached for a caller, or for all, in every worker."""
    policy = load_policy(path, store, prefix)
    if key is not None and user is not None:
        raise Misuse("give KEY or --user ID, not both")
    owner, remarks = None, Remarks()
    if key is not None or user is not None:
        owner = choose_owner(policy, None, key, None, user, False)
        remarks.warnings += owner.mismatches(())
        remarks.notes += owner.notes()
    with live_engine(policy) as engine:
        if not run_blocking(accounts.invalidate(BLOCKING, engine, owner.key if owner else None)):
            raise StoreError(
                "it did not take the invalidation; check that it accepts writes and runs scripts"
            )
    conclude({"caller": owner and owner.label}, _show, remarks, as_json=as_json)


def _show(answer: Mapping[str, Any]) -> None:
    say(f"Invalidated {answer['caller'] or 'every caller'}; all workers follow within 2 s")
