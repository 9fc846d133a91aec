"""Expiry and eviction, and what only the file store does."""

import asyncio
import fcntl
import os
import shutil
import stat
import subprocess
import sys

import lmdb
import pytest

from asgi_ratelimit import Limiter
from asgi_ratelimit.stores.file.folder import Folder
from asgi_ratelimit.stores.ledger import Ledger
from tests.support.stores import EMBEDDED, only_on
from tests.support.waiting import eventually


def keys(limiter):
    return limiter.stats("default")[0].keys


def bounded(store, rate, max_keys=50):
    return store.limiter({"plans": {"default": rate}, "max_keys": max_keys})


@only_on(EMBEDDED)
def test_idle_keys_expire_a_few_at_a_time(store, tick):
    limiter = store.limiter("1/minute")
    for n in range(2000):
        limiter.check("default", n)
    store.advance(62)
    limiter.check("default", "busy")
    assert 1900 < keys(limiter) < 2000
    for _ in range(40):
        limiter.check("default", "busy")
    assert keys(limiter) == 1


@only_on(EMBEDDED)
@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_a_flood_never_frees_a_caller_who_is_being_refused(store, algorithm):
    limiter = bounded(store, {"rate": "100/day", "algorithm": algorithm})
    assert limiter.check("default", "exhausted", 100) and limiter.check("default", "heavy", 60)
    assert limiter.check("default", "greedy", 1) and not limiter.check("default", "greedy", 100)
    assert all(limiter.check("default", n, 2) for n in range(1000))
    assert keys(limiter) == 50
    left = [limiter.peek("default", key).remaining for key in ("exhausted", "heavy", "greedy")]
    assert left == [0, 40, 99]


@only_on(EMBEDDED)
def test_when_nothing_can_go_new_keys_share_an_overflow_budget(store, logged):
    limiter = bounded(store, "1/hour")
    assert sum(bool(limiter.check("default", n)) for n in range(500)) == 51
    assert not any(limiter.check("default", n) for n in range(500))
    assert len(logged("overflow budget")) == 1
    store.advance(3600)
    assert all(limiter.check("default", f"new-{n}") for n in range(50))


@only_on(EMBEDDED)
def test_several_new_keys_in_one_request_stay_within_max_keys(store):
    limiter = bounded(store, ["9/minute", "9/hour", "9/day"], max_keys=10)
    assert all(limiter.check("default", n).remaining == 8 for n in range(30))
    assert sum(stats.keys for stats in limiter.stats("default")) == 10


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("data.mdb"))


@only_on(["file"])
def test_a_large_window_keeps_a_small_record(store, tmp_path):
    limiter = store.limiter([{"rate": "70,000/day", "algorithm": "sliding_window"}])
    for _ in range(7000):
        assert limiter.check("default", "a", 10)
        store.advance(12)
    assert not limiter.check("default", "a")
    assert size_of(tmp_path) <= 64 * 1024


def run(url, code):
    policy = {"plans": {"default": "500/day"}, "store_timeout": "5s"}
    start = f"from asgi_ratelimit import Limiter; limiter = Limiter({policy}, store={url!r})\n"
    return subprocess.Popen([sys.executable, "-c", start + code], stdout=subprocess.PIPE, text=True)


def test_processes_share_a_file_store_and_it_outlives_them(tmp_path):
    url = f"file://{tmp_path}/a b"
    count = "print(sum(bool(limiter.check('default', 'a')) for _ in range(300)))"
    processes = [run(url, count) for _ in range(3)]
    assert sum(int(process.communicate()[0]) for process in processes) == 500
    [stats] = Limiter("500/day", store=url).stats("default")
    assert (stats.allowed, stats.denied, stats.keys) == (500, 400, 1)


def test_a_store_that_was_used_before_a_fork(tmp_path):
    forking = """import os
limiter.check('default', 'a')
children = [os.fork() or os._exit(any(limiter.check('default', 'a').degraded for _ in range(100)))
            for _ in range(3)]
print([os.waitpid(child, 0)[1] for child in children], limiter.check('default', 'a').remaining)"""
    assert run(f"file://{tmp_path}", forking).communicate()[0] == "[0, 0, 0] 198\n"


def test_folders_are_private_and_an_earlier_boots_are_deleted(tmp_path, logged):
    earlier, unrelated = tmp_path / "s" / f"v1-{'0' * 16}", tmp_path / "s" / "notes"
    for folder in (earlier, unrelated):
        folder.mkdir(0o700, parents=True)
    Limiter("1/day", store=f"file://{tmp_path}/s").check("default", "a")
    assert (earlier.exists(), unrelated.exists()) == (False, True)
    assert {stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (tmp_path / "s").rglob("*")} == {
        0
    }
    assert len(logged("limits for this host")) == 1


def test_outside_a_server_the_default_is_private_memory(logged):
    assert all(Limiter("1/day").check("default", "a") for _ in range(2))
    assert len(logged("limits for this process")) == 2


def test_a_folder_that_cannot_be_used_falls_back_to_memory(tmp_path, logged):
    (tmp_path / "file").touch()
    limiter = Limiter("1/day", store=f"file://{tmp_path}/file/store")
    decisions = [limiter.check("default", "a") for _ in range(2)]
    assert [(d.allowed, d.degraded) for d in decisions] == [(True, True), (False, True)]
    assert len(logged("Not a directory")) == 1


@pytest.mark.parametrize("keys_of_another", [0, 20_000])  # enough to make it grow the file
def test_a_stuck_lock_hands_out_no_fresh_budget_and_recovers(
    tmp_path, logged, keys_of_another, tick
):
    limiter = Limiter(
        {"plans": {"p": "3/day"}, "store_timeout": "20ms"}, store=f"file://{tmp_path}"
    )
    assert limiter.check("p", "a", 2)
    flood = f"for n in range({keys_of_another}): limiter.check('default', n)"
    run(f"file://{tmp_path}", flood).communicate()
    holder = os.open(next(tmp_path.rglob("turn")), os.O_RDWR)
    fcntl.flock(holder, fcntl.LOCK_EX)
    decisions = [limiter.check("p", "a") for _ in range(2)]
    assert [(d.allowed, d.degraded) for d in decisions] == [(True, True), (False, True)]
    os.close(holder)
    eventually(lambda: not limiter.check("p", "other").degraded)
    assert not limiter.check("p", "a")
    assert (len(logged("is unavailable")), len(logged("is back"))) == (1, 1)


def test_a_deleted_folder_is_put_back_with_its_budgets(tmp_path):
    url = f"file://{tmp_path}/s"
    limiter = Limiter("500/day", store=url)
    assert limiter.check("default", "a", 500)
    shutil.rmtree(tmp_path / "s")
    eventually(lambda: not limiter.check("default", "a") and size_of(tmp_path))
    assert run(url, "print(limiter.peek('default', 'a').remaining)").communicate()[0] == "0\n"


@only_on(["memory", "file"])
def test_max_keys_busy_windows_fit_and_an_eviction_is_logged(store, logged):
    keys = range(300)
    limiter = store.limiter({"plans": {"default": "200/hour"}, "max_keys": len(keys)})
    for _ in range(100):
        store.advance(30)
        for key in keys:
            limiter.check("default", key)
    assert {limiter.peek("default", key).remaining for key in keys} == {100}
    assert not logged("raise max_keys")
    assert limiter.check("default", "one more")
    assert len(logged("max_keys = 300")) == 1


def test_a_journal_entry_outlives_a_request_that_is_cancelled_while_sending_it(
    tmp_path, clock, tick, monkeypatch
):
    policy = {"plans": {"p": "10/day"}, "store_timeout": "10ms"}
    limiter = Limiter(policy, store=f"file://{tmp_path}", clock=clock)
    assert limiter.check("p", "a").remaining == 9
    [lock_file] = tmp_path.rglob("turn")
    holder = lock_file.open()
    fcntl.flock(holder, fcntl.LOCK_EX)
    assert limiter.check("p", "a", 4).degraded
    fcntl.flock(holder, fcntl.LOCK_UN)
    clock.advance(1)
    assert not limiter.check("p", "another").degraded

    def fill_the_map(*_):
        """Another worker then takes the lock, so the request has to wait for the larger map."""
        monkeypatch.undo()
        monkeypatch.setattr(Folder, "try_lock", lambda *_: None)
        asyncio.current_task().cancel()
        raise lmdb.MapFullError

    monkeypatch.setattr(Ledger, "replay", fill_the_map)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(limiter.acheck("p", "a"))
    monkeypatch.undo()
    holder.close()
    assert limiter.check("p", "a").remaining == 4
    limiter.close()
