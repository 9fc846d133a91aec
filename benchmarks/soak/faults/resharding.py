"""A cluster whose slots move while their callers are spending."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.redis_servers import RedisCluster, RedisServer

from ..proof import require
from ..trial import Trial


def resharded(trial: Trial) -> None:
    cluster = trial.stack.enter_context(RedisCluster())
    trial.serve(cluster.url)
    moved = 0
    for target in cluster.nodes[: trial.scale.rounds]:
        trial.spend_before()
        slots = _used_slots_outside(cluster, target)
        # Some stay half moved, with their keys on either side, for as long as callers spend.
        half_moved = slots[::3]
        for position, slot in enumerate(half_moved):
            cluster.begin_move(slot, target, move_keys=position % 2 == 0)
        with ThreadPoolExecutor(1) as pool:
            spending = pool.submit(trial.spend_during)
            while not spending.done():
                # Listed afresh, to catch the callers that have only just begun.
                whole = set(_used_slots_outside(cluster, target)) - set(half_moved)
                cluster.move_slots(whole, target)
                moved += len(whole)
            spending.result()
        for slot in half_moved:
            cluster.finish_move(slot, target)
        moved += len(half_moved)
    asks, moves = (_redirections(cluster, kind) for kind in ("ASK", "MOVED"))
    require(moved and asks, "no request met a slot on the move")
    trial.evidence = f"{moved:,} slots moved; {asks:,} ASK and {moves:,} MOVED replies"
    trial.recover()


def _used_slots_outside(cluster: RedisCluster, target: RedisServer) -> list[int]:
    keys = (key for node in cluster.nodes if node is not target for key in node.call("KEYS", "*"))
    return sorted({cluster.slot_for(key) for key in keys if cluster.node_for(key) is not target})


def _redirections(cluster: RedisCluster, kind: str) -> int:
    total = 0
    for node in cluster.nodes:
        with node.client() as client:
            total += client.info("errorstats").get(f"errorstat_{kind}", {}).get("count", 0)
    return total
