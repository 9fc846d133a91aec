"""The busiest callers as the first version to have `top` stored them, read back through it.

The files in activity_v1/ are frozen data. They hold these requests under a limit of 3/day:

    at the fake clock's start   5 of ZOE, and 1 from 2001:db8::7
    a minute later              4 of ZOE, and 4 from 192.0.2.1
"""

import json
from pathlib import Path

import lmdb
import pytest

from asgi_ratelimit import Activity, Caller
from asgi_ratelimit.runtime.places import _boot
from tests.support.databases import open_database
from tests.support.quick_site import QuickSite
from tests.support.stores import SQL, only_on

SAMPLES = Path(__file__).with_name("activity_v1")
ZOE = Caller.from_user("auth0|Zoë\n")
IPV4, IPV6 = Caller.from_ip("192.0.2.1"), Caller.from_ip("2001:db8::")


def sample(name):
    return json.loads((SAMPLES / f"{name}.json").read_text("utf-8"))


def put_notes(root, notes):
    folder = root / "store" / f"v1-{_boot()}" / "prefix-sample.app"
    folder.mkdir(parents=True)
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for key, value in notes.items():
            transaction.put(bytes.fromhex(key), value.encode())


def put_rows(database):
    binary, mark = ("BLOB", "?") if database.kind == "sqlite" else ("bytea", "%s")
    with database.connect() as connection:
        connection.execute(
            f"CREATE TABLE asgi_ratelimit_v1 (prefix text, key {binary}, value {binary}, "
            "expires_at bigint, PRIMARY KEY (prefix, key))"
        )
        for prefix, key, value, expires_at in sample("sql"):
            connection.execute(
                f"INSERT INTO asgi_ratelimit_v1 VALUES ({mark}, {mark}, {mark}, {mark})",
                (prefix, key.encode(), value.encode(), expires_at),
            )


@only_on(["file", *SQL, "redis"])
def test_the_counts_are_read_and_added_to(store, clock, request, tmp_path):
    if store.kind == "file":
        put_notes(tmp_path, sample("file"))
    elif store.kind in SQL:
        put_rows(database := open_database(store.kind, request))
        store.url = database.url
    else:
        with request.getfixturevalue("shared_redis").client() as client:
            for key, counts in sample("redis").items():
                client.zadd(key, counts)
    limiter = store.limiter("3/day", prefix="sample.app")
    clock.advance(60)
    QuickSite(limiter).get(peer="192.0.2.1")
    expected = [Activity(IPV4, 4, 1), Activity(ZOE, 3, 6), Activity(IPV6, 1, 0)]
    assert limiter.top(by="allowed") == expected
    clock.advance(9 * 60)
    assert limiter.top() == [Activity(ZOE, 0, 4), Activity(IPV4, 4, 1)]


@only_on(["file"])
@pytest.mark.parametrize(
    "damaged",
    [
        "",
        '{"minute":28333333,"allo',
        "[]",
        '{"minute":28333333,"allowed":[],"denied":{}}',
        '{"minute":28333333,"allowed":{"id:a":"7"},"denied":{}}',
    ],
)
def test_a_damaged_minute_starts_afresh(store, tmp_path, damaged):
    put_notes(tmp_path, dict.fromkeys(sample("file"), damaged))
    app = QuickSite(store.limiter("3/day", prefix="sample.app"))
    app.statuses(4, peer="192.0.2.1")
    assert app.limiter.top() == [Activity(IPV4, 3, 1)]
