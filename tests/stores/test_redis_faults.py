"""What the Redis store tells the layers above it: whether a step ran, and whether data was lost."""

import asyncio
import time

import pytest

from asgi_ratelimit.core.algorithms import GCRA
from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.core.step import Charge, Op
from asgi_ratelimit.core.units import DAY
from asgi_ratelimit.policy.loading import load_value
from asgi_ratelimit.policy.model import Overrides
from asgi_ratelimit.runtime.clock import Clock
from asgi_ratelimit.runtime.io import ASYNCIO, BLOCKING
from asgi_ratelimit.runtime.log import Log
from asgi_ratelimit.stores.contract import NewRun, StoreError
from asgi_ratelimit.stores.redis.store import RedisStore
from tests.support.asgi_calls import let_others_run
from tests.support.redis_servers import RedisServer
from tests.support.waiting import let_connections_go_stale, until

CHARGE = Charge(Limit("p", 99, DAY, 99, GCRA), "a")


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def timeout():
    return "5s"


@pytest.fixture(params=[BLOCKING, ASYNCIO], ids=["sync", "async"])
async def step(request, server, timeout):
    policy = load_value({"plans": {"p": "1/s"}, "store_timeout": timeout}, Overrides(server.url))
    store = RedisStore(policy.store, Clock(), Log())
    yield lambda: store.step(request.param, Op.CHARGE, [CHARGE])
    await store.close(request.param)


FAULTS = {
    "stopped": (RedisServer.stop, False, "5s"),
    "frozen": (RedisServer.freeze, True, "1s"),
    "full": (lambda server: server.call("CONFIG", "SET", "maxmemory", 1), False, "5s"),
    "alone": (lambda server: server.call("CONFIG", "SET", "min-replicas-to-write", 1), False, "5s"),
    "forbidden": (lambda server: server.call("ACL", "SETUSER", "default", "-evalsha"), False, "5s"),
}


async def meet_the_server(step):
    with pytest.raises(NewRun):
        await step()
    await step()


@pytest.mark.parametrize(("fault", "maybe_applied", "timeout"), FAULTS.values(), ids=FAULTS)
async def test_an_error_says_whether_the_step_may_have_run(server, step, fault, maybe_applied):
    await meet_the_server(step)
    await asyncio.to_thread(fault, server)
    let_connections_go_stale()
    await let_others_run()  # so that the loop sees a connection close
    for expected in (maybe_applied, False):  # the second is never sent
        with pytest.raises(StoreError) as raised:
            await step()
        assert raised.value.maybe_applied is expected


@pytest.mark.parametrize("noticed", [False, True], ids=["between steps", "after an outage"])
async def test_a_restart_is_reported_once_before_any_step_runs(server, step, noticed):
    await meet_the_server(step)
    await asyncio.to_thread(server.stop)
    if noticed:
        with pytest.raises(StoreError):
            await step()
    await asyncio.to_thread(server.start)

    async def fails():
        with pytest.raises(StoreError):
            await step()

    with pytest.raises(NewRun) as raised:
        await until(fails)
    assert raised.value.started_at <= time.monotonic()
    [verdict] = (await step()).verdicts
    assert verdict.remaining == 98
