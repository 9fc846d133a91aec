"""Whatever a key holds, the script ends quickly, and what it could not have written is ignored."""

import random
import struct
from contextlib import closing
from math import inf, nan
from secrets import token_hex

import pytest
import redis

from asgi_ratelimit import Limiter
from asgi_ratelimit.stores.redis.script import SOURCE
from tests.support.lua54 import Lua54Server
from tests.support.redis_servers import HOST, RedisServer

KINDS = {"bucket": "b", "window": "w", "slots": "s"}
CAPACITY = 50
IMPOSSIBLE = [nan, inf, -inf, 1e300, -1e300, 2.0**64, 5e-324, 0.5]
ONCE_LOOPED = "01490d247cffcd37d04396565bafb9176a08909858a8db670002bfd989be9e448a29019d9f436b54c9"


@pytest.fixture(scope="module", params=[RedisServer, Lua54Server], ids=["lua 5.1", "lua 5.4"])
def client(request):
    with request.param() as server, redis.Redis(HOST, server.port, protocol=2) as client:
        yield client


@pytest.fixture(params=KINDS)
def step(request, client):
    """`step(op, amount, detail)` runs the script on the key "k", and gives what remains."""
    client.delete("k")

    def run(op="charge", amount=1, detail=0):
        limit = f"{KINDS[request.param]} {CAPACITY} 86400000000 {CAPACITY}"
        reply = client.eval(SOURCE, 1, "k", op, f"{limit} {amount} {detail}")
        assert all(type(number) is int and -1 <= number < 2**53 for number in reply), reply
        _, _, remaining, _, _ = reply
        return remaining

    return run


def with_field(record, position, number):
    return record[:position] + struct.pack("<d", number) + record[position + 8 :]


def test_an_impossible_number_in_any_field_is_a_fresh_budget(client, step):
    assert [step() for _ in range(3)] == [49, 48, 47]
    record = client.get("k")
    for position in range(1, len(record), 8):
        for number in IMPOSSIBLE:
            client.set("k", with_field(record, position, number))
            assert (step("peek"), step(), step()) == (50, 49, 48), (position, number)


def test_random_bytes_of_any_length_are_a_fresh_budget(client, step):
    rng = random.Random(0)
    lengths = [*range(60), *[24, 32, 40, 48, 56] * 20, 16 * 200, 16 * 100_000, 16 * 100_000 + 8]
    for value in [bytes.fromhex(ONCE_LOOPED), *(b"\1" + rng.randbytes(n) for n in lengths)]:
        client.set("k", value)
        assert step() == 49, value[:99].hex()


def test_no_operation_fails_on_a_record_that_is_only_unlikely(client, step):
    rng = random.Random(1)
    for _ in range(12):
        step()
    record = client.get("k")
    [now] = struct.unpack_from("<d", record, 1)
    numbers = [*IMPOSSIBLE, 0, 1, -1, 49, 1e12, 2**53 - 1, now, now * 2, now * 4, now - 1e11]
    steps = [("charge", 1, 0), ("charge", 45, 10**9), ("peek", 1, 0), ("cancel", 3, 1)]
    steps += [("adjust", 500, 1), ("adjust", -5, int(now))]
    for _ in range(200):
        spoilt = record
        for position in rng.sample(range(1, len(record), 8), rng.randint(1, 2)):
            spoilt = with_field(spoilt, position, rng.choice(numbers))
        client.set("k", spoilt)
        assert all(0 <= step(*rng.choice(steps)) <= CAPACITY for _ in range(2))


def test_a_quota_that_the_script_could_not_have_written_is_fresh(shared_redis):
    prefix = token_hex(4)
    limiter = Limiter(
        {"plans": {"default": f"{CAPACITY}/year"}, "prefix": prefix, "store_timeout": "5s"},
        store=shared_redis.url,
    )
    rng = random.Random(2)

    def remaining():
        decision = limiter.check("default", "ann")
        assert not decision.degraded
        return decision.remaining

    with closing(limiter), shared_redis.client() as client:
        assert [remaining() for _ in range(2)] == [49, 48]
        [key] = client.keys(f"{prefix}:{{id:ann}}:*")
        meter = client.hget(key, "m")
        for value in [
            meter[:-1],
            b"\2" + meter[1:],
            *(b"\1" + rng.randbytes(n) for n in range(80)),
        ]:
            client.hset(key, "m", value)
            assert remaining() == 49, value.hex()
        for _ in range(50):
            client.hset(key, mapping={"m": b"\1\0\0" + rng.randbytes(216), "b": rng.randbytes(9)})
            assert remaining() == 49
        client.set(key, "not a hash")
        assert [remaining() for _ in range(2)] == [49, 48]
