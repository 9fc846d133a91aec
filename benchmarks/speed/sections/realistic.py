"""What a realistic policy costs beside the simple one, and how that grows with its size."""

from ..effort import Effort
from ..hosting import hosted
from ..rounds import time_added
from ..setups import OURS, Setup
from ..tables import Table, against

_MODULE = "ours_realistic"
_SETUPS = [
    Setup(OURS, _MODULE, "Simple: one route, one limit, 1,000 keys", style="simple"),
    Setup(OURS, _MODULE, "Realistic: 200 routes, 1,000 keys", style="realistic"),
    Setup(OURS, _MODULE, "Ten times: 2,000 routes, 10,000 keys", style="realistic", scale=10),
]
_NOTE = (
    "Marked FastAPI routes with path parameters, a trusted proxy, a customer for each key, and "
    "two limits (the plan, and one by address), in memory. FastAPI's routing varies by more than "
    "the limiter costs, so in every row the limiter reads and matches the real app's "
    "routes but a stand-in answers. That keeps the processor's caches warmer than a real app would."
)


def realistic(effort: Effort) -> list[Table]:
    with hosted(_SETUPS) as hosts:
        timings = time_added(hosts, effort._replace(rounds=effort.rounds * 2))
    simple, typical, tenfold = (timing.added.median for timing in timings)
    judgements = [
        ["", "", ""],
        against(typical / simple, 2.5),
        against(tenfold / typical, 1.3),
    ]
    columns = ["Policy", "µs added", "Bare app, µs", "To the row above", "Target", "Result"]
    table = Table("A realistic policy", _NOTE, columns)
    for (setup, added, bare, _), judged in zip(timings, judgements, strict=True):
        table.rows.append([setup.variant, added.text(), f"{bare.median:.1f}", *judged])
        table.measurements.append(
            {"policy": setup.variant, "added_us": added._asdict(), "bare_us": bare._asdict()}
        )
    return [table]
