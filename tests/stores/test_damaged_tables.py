"""A damaged record in a file or a database is a fresh budget, as it is on Redis."""

import random
from contextlib import closing
from pathlib import Path

import lmdb
import pytest

from tests.support.databases import TABLE, Database
from tests.support.fleets import Fleet
from tests.support.sites import SITES
from tests.support.stores import only_on

LIMITS = {
    "window": "50/day",
    "bucket": {"rate": "50/day", "algorithm": "gcra"},
    "fair": {"rate": "50/day", "per": "all", "fair": True},
    "quota": "50/year",
}
# The length of a budget's key in a file.
KEY_LENGTH = 18
on_every_table = only_on(["file", "sqlite", "postgres"])


def overwrite_in_files(folder, value):
    [data] = folder.rglob("data.mdb")
    with lmdb.open(str(data.parent)) as env, env.begin(write=True) as transaction:
        for key, _ in list(transaction.cursor()):
            if len(key) == KEY_LENGTH:
                transaction.put(key, value)


@pytest.fixture
def overwrite(store, request):
    """`overwrite(limiter, value)` puts the value in place of every budget's record."""

    def run(limiter, value):
        if store.kind == "file":
            limiter.close()  # a process may open the file only once
            overwrite_in_files(Path(store.url.removeprefix("file://")), value)
            return
        if store.kind == "sqlite":
            database, mark = Database.sqlite(store.url.removeprefix("sqlite:///")), "?"
        else:
            database, mark = Database(store.url, server.connect), "%s"
        where = f"prefix = {mark} AND key < {mark}"
        database.execute(
            f"UPDATE {TABLE} SET value = {mark} WHERE {where}", value, store.prefix, b"c"
        )

    server = request.getfixturevalue("shared_postgres") if store.kind == "postgres" else None
    return run


@on_every_table
@pytest.mark.parametrize("kind", LIMITS)
def test_a_record_that_is_cut_short_is_a_fresh_budget(store, overwrite, kind):
    limiter = store.limiter([LIMITS[kind]])
    assert limiter.check("default", "ann").remaining == 49
    for ask, remaining in [(limiter.check, 49), (limiter.peek, 50)]:
        overwrite(limiter, b"\1\2\3")
        decision = ask("default", "ann")
        assert (decision.remaining, decision.degraded) == (remaining, False)
    assert limiter.check("default", "ann").remaining == 49


@only_on(["sqlite"])
@pytest.mark.parametrize("limit", [*LIMITS.values(), {"concurrent": 50}], ids=[*LIMITS, "slots"])
def test_no_bytes_make_a_request_fail(store, overwrite, limit):
    limiter, rng = store.limiter([limit]), random.Random(0)
    app = SITES["wsgi"](limiter).route("/work")
    for length in [*range(1, 70, 4), 57, 236, 236, 260, 300]:
        assert app.get("/work").status == 200
        overwrite(limiter, rng.randbytes(length))
    for numbers in (216, 240):  # these begin as a meter does
        overwrite(limiter, bytes(17) + b"\1\0\0" + rng.randbytes(numbers))
        assert app.get("/work").status == 200


@only_on(["sqlite"])
def test_a_damaged_record_leaves_the_others_of_its_step_alone(store):
    limiter = store.limiter(["100/year", {"rate": "50/day", "algorithm": "gcra"}])
    database = Database.sqlite(store.url.removeprefix("sqlite:///"))
    damage = f"UPDATE {TABLE} SET value = x'01' WHERE length(value) < 100 AND key < x'63'"
    assert limiter.check("default", "ann", 10)
    database.execute(damage)
    assert limiter.check("default", "ann", 1)
    assert sorted(each.used for each in limiter.usage("ann")) == [1, 11]


@only_on(["file"])
@pytest.mark.parametrize("max_keys", [1000, 1])
def test_one_callers_damaged_record_does_not_stop_another(store, overwrite, max_keys):
    limiter = store.limiter({"plans": {"default": "50/day"}, "max_keys": max_keys})
    assert limiter.check("default", "ann")
    overwrite(limiter, b"\1")
    store.advance(2)
    assert limiter.check("default", "bob").remaining == 49


@pytest.mark.parametrize("limit", ["50/day", "50/year"])
def test_a_damaged_fallback_does_not_stop_a_working_store(shared_redis, tick, limit):
    with Fleet(shared_redis, {"plans": {"default": limit}}) as fleet:
        host = fleet.host()
        with closing(host.limiter):
            assert host.limiter.check("default", "ann").remaining == 49
        overwrite_in_files(fleet.folder, bytes([254, *[127] * 29]))
        host.start()
        assert [host.limiter.check("default", "ann").remaining for _ in range(2)] == [48, 47]
