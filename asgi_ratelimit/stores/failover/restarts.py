"""When this host noticed that each server had restarted, kept in the standby's notes.

Whatever the standby heard from that server before then may be what the server has forgotten.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from time import monotonic
from typing import Any, Final

from ..contract import NewRun
from ..table import Table

_NOTE: Final = b"servers/1"
# A server gives its uptime in whole seconds.
_UPTIME_ERROR_SECONDS: Final = 1
_MOST_EARLIER_RUNS: Final = 8


def note_run(table: Table[Any], run: NewRun, now: int) -> None:
    servers = json.loads(table.note(_NOTE) or "{}")
    known = servers.setdefault(run.server, {"run": run.run, "met_at": monotonic()})
    if known["run"] != run.run:
        # For each run that was met before, oldest first: `restart_seen_at` as it then stood.
        earlier = known.get("earlier", {}) | {known["run"]: known.get("restart_seen_at")}
        if run.run in earlier:
            # As after a failover and back. What it has reported since it started, it still has.
            known["restart_seen_at"] = earlier.pop(run.run)
        elif run.started_at > known["met_at"] - _UPTIME_ERROR_SECONDS:
            # A process that is older than this host's first contact is a replica, with the data.
            known["restart_seen_at"] = now
        known["run"], known["earlier"] = run.run, dict([*earlier.items()][-_MOST_EARLIER_RUNS:])
    table.put_note(_NOTE, json.dumps(servers).encode())


def run_of(table: Table[Any], server: str) -> str:
    run: str = json.loads(table.note(_NOTE) or "{}").get(server, {}).get("run", "")
    return run


def restarts_in(table: Table[Any]) -> Mapping[str, int]:
    """By server: when its last restart was noticed, on the standby's clock."""
    return _restarts(table.note(_NOTE))


@lru_cache(maxsize=16)
def _restarts(note: bytes | None) -> Mapping[str, int]:
    servers = json.loads(note or "{}").items()
    return {name: at for name, x in servers if (at := x.get("restart_seen_at")) is not None}
