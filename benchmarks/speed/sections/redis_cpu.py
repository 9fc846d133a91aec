"""The Redis server's processor time for a check, and from it the nodes for a million a second."""

import math

from redis import Redis

from tests.support.redis_servers import RedisServer

from ..effort import Effort
from ..hosting import hosted
from ..rounds import MICROSECONDS, Figure, batch_size, interleaved
from ..setups import OURS, Setup
from ..tables import Table

_ALGORITHMS = ("gcra", "sliding_window")
_CHECKS_A_SECOND = 1_000_000
_UTILISATION = 0.7
_NOTE = (
    "User and system time from the server's `INFO cpu`, so reading and writing sockets is "
    f"included. Nodes are on paper, for {_CHECKS_A_SECOND:,} checks a second: one core each, keys "
    "spread evenly, no replicas, no TLS, and a network as cheap as loopback."
)


def redis_cpu(effort: Effort) -> list[Table]:
    with RedisServer() as server, server.client() as client:
        setups = [
            Setup(OURS, "ours", algorithm, store=f"{server.url}/{db}", algorithm=algorithm)
            for db, algorithm in enumerate(_ALGORITHMS)
        ]
        with hosted(setups) as hosts:
            cases = [(host, at_once) for host in hosts for at_once in (1, 64)]
            sizes = {case: batch_size(case[0], 2 * effort.batch_seconds, case[1]) for case in cases}
            samples: dict[tuple[object, int], list[float]] = {case: [] for case in cases}
            for host, at_once in interleaved(cases, effort.rounds):
                count, before = sizes[host, at_once], _cpu_seconds(client)
                host.ask("run_limited", count, at_once)
                spent = _cpu_seconds(client) - before
                samples[host, at_once].append(spent / count * MICROSECONDS)
            for host in hosts:
                host.ask("audit")

    columns = ["Algorithm", "In flight", "Redis CPU a check, µs", "Nodes, flat out"]
    table = Table("Redis CPU", _NOTE, [*columns, f"Nodes at {_UTILISATION:.0%}"])
    for host, at_once in cases:
        algorithm, cpu = host.setup.algorithm, Figure.of(samples[host, at_once])
        cores = cpu.median / MICROSECONDS * _CHECKS_A_SECOND
        nodes = [str(math.ceil(cores / share)) for share in (1, _UTILISATION)]
        table.rows.append([f"`{algorithm}`", str(at_once), cpu.text(), *nodes])
        table.measurements.append(
            {"algorithm": algorithm, "in_flight": at_once, "cpu_us": cpu._asdict()}
        )
    return [table]


def _cpu_seconds(client: Redis) -> float:
    info = client.info("cpu")
    return info["used_cpu_user"] + info["used_cpu_sys"]
