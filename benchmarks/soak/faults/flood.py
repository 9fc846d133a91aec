"""Several times more distinct keys than the store may hold."""

import time

import lmdb

from asgi_ratelimit.stores.shared import MINUTES

from ..proof import require
from ..trial import Trial

_KEYS_AT_ONCE = 2500
_MOST_SECONDS = 450
# Besides budgets, the database has a few records of counters, and one for each minute of `top`.
_MOST_COUNTERS = 16 + MINUTES


def flooded(trial: Trial) -> None:
    store = trial.folder / "store"
    trial.serve(store.as_uri())
    trial.spend_before()
    trial.stream.pause_between_requests = 0.1  # leaves the processor to the flood
    exhausted, keys = trial.cast("exhausted"), trial.scale.flood_keys
    deadline = time.monotonic() + _MOST_SECONDS
    # One request at a time, since the store has one writer. Any worker may take each.
    for number, first in enumerate(range(0, keys, _KEYS_AT_ONCE)):
        require(time.monotonic() < deadline, f"only {first:,} keys in {_MOST_SECONDS} s")
        admitted = trial.client.flood(first, _KEYS_AT_ONCE).body
        require(admitted == b"%d" % _KEYS_AT_ONCE, f"new keys were refused after {first:,}")
        # The other half stay silent, so that it is not their asking that keeps them stored.
        insistent = exhausted[::2]
        trial.client.ask(insistent[number % len(insistent)])
    trial.spend_during()
    trial.recover()

    (database,) = store.rglob("data.mdb")
    with lmdb.open(str(database.parent), readonly=True) as environment:
        held = environment.stat()["entries"]
    most = trial.scale.max_keys
    require(most <= held <= most + _MOST_COUNTERS, f"{held:,} records for max_keys = {most:,}")
    size = database.stat().st_size / 2**20
    trial.evidence = f"{keys:,} keys admitted; the store stayed at {most:,} ({size:.1f} MiB)"
