"""Bans as the first version to have them stored them, read back through the public API.

bans_v1/notes.json is frozen data: the text of each note, by name. At the fake clock's start,
198.51.100.1 was refused three times and so banned, and 198.51.100.2 twice. By hand, a user was
banned with no end, acme was banned for an hour, and ann was banned and unbanned.
"""

import json
from pathlib import Path

import lmdb

from asgi_ratelimit import Ban, Caller, Limiter
from asgi_ratelimit.stores.file.places import _boot
from tests.support.databases import open_database
from tests.support.sites import WsgiSite
from tests.support.stores import only_on

SAMPLES = Path(__file__).with_name("bans_v1")
NOTES = json.loads((SAMPLES / "notes.json").read_text("utf-8"))


def put_sample(store, request):
    if store.kind == "file":
        folder = request.getfixturevalue("tmp_path") / "store" / f"v1-{_boot()}/prefix-sample.app"
        folder.mkdir(parents=True)
        with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
            for name, text in NOTES.items():
                transaction.put(b"\xff" * 19 + name.encode(), text.encode())
    elif store.kind == "sqlite":
        database = open_database(store.kind, request)
        store.url = database.url
        with database.connect() as connection:
            connection.execute(
                "CREATE TABLE asgi_ratelimit_v1 (prefix text, key BLOB, value BLOB, "
                "expires_at bigint, PRIMARY KEY (prefix, key))"
            )
            connection.executemany(
                "INSERT INTO asgi_ratelimit_v1 VALUES ('sample.app', ?, ?, 9007199254740991)",
                [(f"n{name}".encode(), text.encode()) for name, text in NOTES.items()],
            )
    else:
        values = {f"sample.app:{{notes}}:{name}": f"5eed {text}" for name, text in NOTES.items()}
        server = request.getfixturevalue("shared_redis")
        with server.client() as client:
            client.mset(values)

        def remove():  # other samples have the same prefix
            server.call("DEL", *server.call("KEYS", "sample.app:*"))

        request.addfinalizer(remove)


@only_on(["file", "sqlite", "redis"])
def test_bans_refusals_and_earlier_bans_are_kept(store, clock, request):
    put_sample(store, request)
    limiter = Limiter.from_file(SAMPLES / "policy.toml", store=store.url, clock=clock)
    request.addfinalizer(limiter.close)
    app = WsgiSite(limiter)
    clock.advance(100)
    assert set(limiter.bans()) == {
        Ban(Caller.from_ip("198.51.100.1"), 800, "refused 3 times by 'login'"),
        Ban(Caller.from_user("auth0|Zoë"), None, "fraud"),
        Ban(Caller("acme"), 3500, None),
    }
    assert app.get(user="auth0|Zoë").status == 403

    app.get("/login", peer="198.51.100.2")
    assert app.get(peer="198.51.100.2").headers["retry-after"] == "900"
    clock.advance(800)
    app.statuses(3, "/login", peer="198.51.100.1")
    assert app.get(peer="198.51.100.1").headers["retry-after"] == "7200"
