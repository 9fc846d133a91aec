"""A flood of addresses against a limit that bans, while one caller is banned by hand."""

import time
from contextlib import closing

from asgi_ratelimit import Ban, Caller, Limiter
from asgi_ratelimit.fleet.ban_list import MOST_OTHERS, PAGES
from tests.support.redis_servers import RedisServer

from ..plans import ALGORITHMS, LIMIT
from ..proof import require, wait_until
from ..trial import WORKERS, Trial

_ADDRESSES_AT_ONCE = 2500
# Of those, how many go on until they are banned.
_INSISTENT = 25
_MOST_SECONDS = 3600
_MOST_STORED_BYTES = 16 * 2**20
_REACHES_ALL_SECONDS = 2


def many_addresses(trial: Trial) -> None:
    """Each address counts towards a ban, and some earn one. The trial fails if a worker grows."""
    redis = trial.stack.enter_context(RedisServer())
    trial.serve(redis.url, {"SOAK_BAN_AFTER": "2/hour"})
    trial.spend_before()
    operator = trial.stack.enter_context(closing(_operator(redis)))
    abuser = trial.new_caller(ALGORITHMS[0], "abuser")
    # It ends before any of the flood's bans does, so of one pool it would be dropped first.
    operator.ban(abuser.name, 2 * _MOST_SECONDS, reason="by hand")
    time.sleep(_REACHES_ALL_SECONDS)

    addresses, deadline = trial.scale.flood_keys, time.monotonic() + _MOST_SECONDS
    with trial.stream.paused():
        for first in range(0, addresses, _ADDRESSES_AT_ONCE):
            require(time.monotonic() < deadline, f"only {first:,} addresses in {_MOST_SECONDS} s")
            # With one turn more than there are workers, some worker refuses the same ones twice.
            for count in (_ADDRESSES_AT_ONCE, *[_INSISTENT] * WORKERS):
                refused = trial.client.flood(first, count, of="addresses").body
                require(refused == b"%d" % count, f"some were let in after {first:,}")
    earned, room = addresses // _ADDRESSES_AT_ONCE * _INSISTENT, PAGES * MOST_OTHERS
    wait_until(lambda: len(operator.bans()) > min(earned, room * 9 // 10), "the bans to be stored")

    with closing(_operator(redis)) as newcomer:
        bans = newcomer.bans()
    require(len(bans) <= room + 1, f"the store has {len(bans):,} bans")
    require(_by_hand(bans) == [Caller(abuser.name)], "the flood pushed out the ban by hand")
    answers = trial.spend({abuser: 2 * LIMIT})
    require(all(x.refused for x in answers), "a worker let in the caller who was banned by hand")
    size = sum(redis.call("STRLEN", key) for key in redis.call("KEYS", "*:{notes}:*"))
    require(size < _MOST_STORED_BYTES, f"bans and their counts take {size:,} bytes")

    operator.unban(abuser.name)
    time.sleep(_REACHES_ALL_SECONDS)
    trial.spend_during()
    trial.recover()
    trial.evidence = (
        f"{addresses:,} addresses refused and {earned:,} banned; the store kept {len(bans):,} bans "
        f"({size / 2**20:.1f} MiB with the counts), with the one by hand"
    )


def _operator(redis: RedisServer) -> Limiter:
    """Only bans, so its own limit does not matter."""
    return Limiter({"plans": {"any": "unlimited"}, "store_timeout": "5s"}, store=redis.url)


def _by_hand(bans: list[Ban]) -> list[Caller]:
    return [each.caller for each in bans if each.reason == "by hand"]
