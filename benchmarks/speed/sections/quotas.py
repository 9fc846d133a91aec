"""What a plan with a rate and a quota costs beside one with two rates."""

import tempfile

from tests.support.redis_servers import RedisServer

from ..effort import Effort
from ..hosting import hosted
from ..rounds import time_added
from ..setups import OURS, Setup
from ..tables import Table, against

_PLANS = {
    "rate": "Two rates",
    "quota": "A rate and a quota",
    "billing": "A rate and a quota with an anchor and an alert",
}
_TARGET = 1.0
_NOTE = "The second limit is 4000/6 days or 4000/month. The anchors fall on every day of a month."


def quotas(effort: Effort) -> list[Table]:
    columns = ["Store", "Plan", "µs added", "To two rates", "Target", "Result"]
    table = Table("A rate and a quota", _NOTE, columns)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, RedisServer() as server:
        # The number keeps each plan's budgets apart from the others'.
        stores = {
            "Memory": "memory://",
            "File": f"file://{folder}/{{}}",
            "Redis": server.url + "/{}",
        }
        for store, url in stores.items():
            setups = [
                Setup(OURS, "ours_quotas", plan, url.format(number), style=style)
                for number, (style, plan) in enumerate(_PLANS.items())
            ]
            with hosted(setups) as hosts:
                timings = time_added(hosts, effort._replace(rounds=effort.rounds * 2))
            for setup, added, _, _ in timings:
                ratio = added.median / timings[0].added.median
                judged = ["", "", ""] if setup is setups[0] else against(ratio, _TARGET)
                table.rows.append([store, setup.variant, added.text(), *judged])
                table.measurements.append(
                    {"store": store, "plan": setup.variant, "added_us": added._asdict()}
                )
    return [table]
