"""What counting each caller's requests for `top` adds to an admitted request."""

import tempfile

from ..effort import Effort
from ..hosting import hosted
from ..rounds import time_added
from ..setups import OURS, Setup
from ..tables import Table, verdict

_MODULE = "ours_top"
_MOST_SHARE = 0.05
# The difference is small beside the noise of one round.
_TIMES_THE_ROUNDS = 4
_NOTE = (
    "The app with the limiter as it comes, less the same app and limiter with the counting taken "
    "out. 10,000 keys are more than a process keeps, so that row includes dropping the lowest "
    "counts. A shared store is also sent the counts once a second, by a background thread, which "
    "these figures leave out."
)


def top(effort: Effort) -> list[Table]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        setups = [
            Setup(OURS, _MODULE, "`memory://`, 1,000 keys"),
            Setup(OURS, _MODULE, "`memory://`, 10,000 keys", scale=10),
            Setup(OURS, _MODULE, "`file://`, 1,000 keys", store=f"file://{folder}"),
        ]
        with hosted(setups) as hosts:
            for host in hosts:  # the limiter that does not count has yet to see each key
                host.ask("run_bare", host.setup.keys)
            timings = time_added(hosts, effort._replace(rounds=effort.rounds * _TIMES_THE_ROUNDS))
    columns = ["Store", "µs added", "Request without it, µs", "Share", "Target", "Result"]
    table = Table("Counting for `top`", _NOTE, columns)
    for setup, added, without, _ in timings:
        share = added.median / without.median
        judged = [f"{share:.1%}", f"under {_MOST_SHARE:.0%}", verdict(share < _MOST_SHARE)]
        table.rows.append([setup.variant, added.text(2), f"{without.median:.1f}", *judged])
        table.measurements.append(
            {"store": setup.variant, "added_us": added._asdict(), "without_us": without._asdict()}
        )
    return [table]
