"""What SQLite and PostgreSQL both do beyond the contract: many processes, expiry and outages."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import time
from itertools import pairwise

import pytest

from asgi_ratelimit import Limiter, StoreUnavailable
from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.sql.store import SQLStore
from tests.support.asgi_calls import let_others_run
from tests.support.databases import TABLE, admitted
from tests.support.stores import postgres_on
from tests.support.waiting import eventually

# Forks once everything is imported, so that the workers all meet the missing table at once. They
# name the same limits in opposite orders, which would deadlock if locks were taken in that order.
WORKERS = """
import os, sys
from asgi_ratelimit import Limiter

limits = [{"rate": f"150/{days} days", "per": "all"} for days in (10, 20, 30)]
policy = {"store": sys.argv[1], "store_timeout": "5s", "on_store_error": "deny"}
limiters = [Limiter(policy | {"plans": {"p": each}}) for each in (limits, limits[::-1])]
for number in range(6):
    if not os.fork():
        decisions = [limiters[number % 2].check("p", "ann") for _ in range(50)]
        os.write(1, b"%d %d\\n" % (sum(map(bool, decisions)), sum(x.degraded for x in decisions)))
        os._exit(0)
for _ in range(6):
    os.wait()
"""


def returns(limiter):
    eventually(lambda: not limiter.check("p", "probe").degraded)


def test_workers_that_start_at_once_create_the_table_and_hold_one_limit(database):
    done = subprocess.run([sys.executable, "-c", WORKERS, database.url], capture_output=True)
    counts = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert (len(counts), done.stderr) == (6, b"")
    assert [sum(column) for column in zip(*counts, strict=True)] == [150, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_carries_on_after_the_parent_has_closed_its_connection(database):
    limiter = database.limiter("10/day")
    assert admitted(limiter, "ann", 2) == 2
    (has_spent, tell_parent), (has_closed, tell_child) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        spent = 0
        try:
            spent += admitted(limiter, "ann", 1)
            os.write(tell_parent, b".")
            os.read(has_closed, 1)
            spent += admitted(limiter, "ann", 3)
        finally:
            os._exit(spent)
    os.read(has_spent, 1)
    assert limiter.check("p", "ann").remaining == 6
    limiter.close()
    os.write(tell_child, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    assert limiter.check("p", "ann").remaining == 2
    for descriptor in (has_spent, tell_parent, has_closed, tell_child):
        os.close(descriptor)


def test_threads_with_event_loops_of_their_own_share_a_limiter(database):
    limiter, decisions = database.limiter(), []

    async def spend():
        decisions.extend(await asyncio.gather(*(limiter.acheck("p", "ann") for _ in range(40))))

    threads = [threading.Thread(target=asyncio.run, args=[spend()]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (sum(map(bool, decisions)), any(x.degraded for x in decisions)) == (100, False)


async def test_the_table_does_not_grow_under_a_steady_load(database, clock):
    """Every caller is new, and its budget is full again after a second."""
    limiter, sizes = database.limiter("1/second", clock=clock), []
    with postgres_on(clock):
        for second in range(20):
            await asyncio.gather(*(limiter.acheck("p", f"{second}-{n}") for n in range(200)))
            sizes.append(database.rows())
            clock.advance(1)
    assert 200 <= max(sizes) < 1000


async def test_expired_rows_go_in_small_batches_and_no_other_row_goes(database, clock, tick):
    """`tick` stops background work, whose transactions would sweep too."""
    brief = database.limiter("1/second", clock=clock)
    lasting = database.limiter("5/month", clock=clock)
    with postgres_on(clock):
        assert admitted(lasting, "ann", 3) == 3
        await asyncio.gather(*(brief.acheck("p", str(n)) for n in range(1000)))
        for limiter in (brief, lasting):
            limiter.stats("p")
        sizes = [database.rows()]
        for _ in range(8):
            clock.advance(3)
            brief.check("p", "bob")
            brief.stats("p")  # sends the totals, which is a second transaction
            sizes.append(database.rows())
        assert lasting.peek("p", "ann").remaining == 2
    assert sizes[0] > 1000 and sizes[-1] < 10
    assert max(before - after for before, after in pairwise(sizes)) <= 2 * 256


async def test_a_peek_or_a_refusal_leaves_no_row(database):
    limiter = database.limiter("5/day")
    calls = [limiter.acheck("p", str(n), cost=6) for n in range(9)]
    await asyncio.gather(*calls, limiter.apeek("p", "bob"), limiter.acheck("p", "ann"))
    keys = database.execute(f"SELECT key FROM {TABLE}")
    assert sum(key.startswith(b"b") for (key,) in keys) == 1


def test_a_table_that_is_dropped_is_created_again(database):
    limiter = database.limiter()
    limiter.check("p", "ann")
    database.execute(f"DROP TABLE {TABLE}")
    returns(limiter)
    assert database.rows()


def test_users_text_is_never_sql(database):
    text = f"'; DROP TABLE {TABLE}; -- %s ? $1"
    policy = {"limits": {"quoted": {"rate": "1/day", "per": "header:X-Name"}}}
    limiter = database.limiter("1/day", settings=policy, prefix="a.b:c/-d")
    assert (admitted(limiter, text, 2), limiter.check("quoted", text).degraded) == (1, False)


@pytest.mark.parametrize("plan", ["100/day", "100/month"])
def test_a_locked_table_is_an_outage_whose_spending_is_added_afterwards(database, logged, plan):
    limiter, other = database.limiter(plan, timeout="500ms"), database.limiter(plan)
    returns(limiter)
    assert (admitted(limiter, "ann", 60), admitted(limiter, "bob", 10)) == (60, 10)
    with database.locked():
        assert limiter.check("p", "bob").degraded
        assert admitted(limiter, "ann", 60) == 40
    eventually(lambda: [other.peek("p", key).remaining for key in ("ann", "bob")] == [0, 89])
    returns(limiter)
    assert "locked" in logged("is unavailable")[-1]
    assert logged("is back")


@pytest.mark.parametrize(("on_error", "is_allowed"), [("allow", True), ("deny", False)])
def test_on_store_error(database, on_error, is_allowed):
    limiter = database.limiter("9/month", "100ms", {"on_store_error": on_error})
    returns(limiter)
    with database.locked():
        decision = limiter.check("p", "ann")
        with pytest.raises(StoreUnavailable):
            limiter.grant("p", "ann", 5)
    assert (decision.allowed, decision.degraded) == (is_allowed, True)
    eventually(lambda: not limiter.check("p", "bob").degraded)


def test_a_journal_entry_that_is_sent_again_counts_once(database, monkeypatch):
    limiter, replay, sent = database.limiter(timeout="200ms"), SQLStore.replay, []

    async def losing_the_first_answers(store, io, missed):
        verdicts = await replay(store, io, missed)
        sent.append(missed)
        if len(sent) < 3:
            raise StoreError("the answer was lost", maybe_applied=True)
        return verdicts

    returns(limiter)
    monkeypatch.setattr(SQLStore, "replay", losing_the_first_answers)
    with database.locked():
        assert admitted(limiter, "ann", 7) == 7
    eventually(lambda: len(sent) >= 3)
    assert database.limiter().peek("p", "ann").remaining == 93


async def test_a_lock_holds_up_no_event_loop_and_a_short_one_is_no_outage(database):
    limiter = database.limiter()
    await limiter.acheck("p", "ann")
    with database.locked():
        waiting = asyncio.ensure_future(limiter.acheck("p", "ann"))
        # How long the lock lasts. If the check blocked the loop, it would time out first.
        await asyncio.sleep(0.1)
        assert not waiting.done()
    decision = await waiting
    assert (decision.remaining, decision.degraded) == (98, False)


async def test_an_event_loop_that_is_blocked_is_no_outage(database):
    limiter = database.limiter(timeout="500ms")
    returns(limiter)
    with database.locked():
        waiting = asyncio.ensure_future(limiter.acheck("p", "ann"))
        await let_others_run()
    time.sleep(1)  # the app blocks the loop for longer than the time-out
    assert not (await waiting).degraded


@pytest.mark.parametrize("end", [Limiter.close, lambda _: None], ids=["closed", "dropped"])
def test_no_thread_outlives_the_limiter(database, end, engines_to_close):
    before = set(threading.enumerate())
    limiter = Limiter({"plans": {"p": "9/day"}, "store_timeout": "5s"}, store=database.url)
    limiter.check("p", "ann")
    end(limiter)
    engines_to_close.clear()
    del limiter
    eventually(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)
