"""For what happens on another thread or in another process, and so on the real clock."""

import asyncio
import inspect
import threading
import time

from asgi_ratelimit.runtime.clock import GivenClock

_DAY = 86_400
# More than any test that follows the real calendar takes, and less than a test's time-out.
_NEAR_MIDNIGHT = 60
# A sleeper looks at the fake clock every 2 ms, so each has had a look after this long.
_ONE_LOOK = 0.003


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


async def until(condition, seconds=15):
    """As `eventually`, while the event loop runs. The condition may return a coroutine."""
    async with asyncio.timeout(seconds):
        while not (await result if inspect.iscoroutine(result := condition()) else result):
            await asyncio.sleep(_ONE_LOOK)


async def is_waiting(*tasks):
    """Lets each task run until it ends or sleeps on the fake clock. True if none has ended.

    A sleep counts from when it begins, so a test must not move the clock any sooner.
    """
    await asyncio.sleep(_ONE_LOOK)
    await until(lambda: all(task.done() or _is_asleep(task) for task in tasks))
    return not any(task.done() for task in tasks)


def _is_asleep(task):
    awaited = task.get_coro()
    while inspect.iscoroutine(awaited):
        if awaited.cr_code is GivenClock.sleep.__code__:
            return True
        awaited = awaited.cr_await
    return False


def finish_connecting():
    """The thread that opens a limiter's first connection to Redis goes on to open a second and send
    INFO, to tell a proxy from a server. `tick` does not stop it, so wait before counting."""
    eventually(lambda: all(each.name != "ratelimit-connect" for each in threading.enumerate()))


def let_connections_go_stale():
    """The pool trusts a connection that was used within the last millisecond."""
    time.sleep(0.002)


def stay_clear_of_midnight():
    """Days, months and years end then, on the real clock that servers and child processes keep."""
    while (left := -time.time() % _DAY) < _NEAR_MIDNIGHT:
        time.sleep(left + 0.1)
