"""Writing a sample straight into a store, under the prefix "sample.app"."""

import lmdb

from asgi_ratelimit.runtime.places import _boot
from tests.support.databases import open_database
from tests.support.stores import SQL


def put_notes(store, request, notes, *, on_redis):
    """`notes` is the text of each note in a table. `on_redis` is each key's, less the prefix."""
    if store.kind == "file":
        folder = request.getfixturevalue("tmp_path") / "store" / f"v1-{_boot()}/prefix-sample.app"
        folder.mkdir(parents=True)
        with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
            for name, text in notes.items():
                transaction.put(b"\xff" * 19 + name.encode(), text.encode())
    elif store.kind in SQL:
        database = open_database(store.kind, request)
        store.url = database.url
        binary, mark = ("BLOB", "?") if store.kind == "sqlite" else ("bytea", "%s")
        with database.connect() as connection:
            connection.execute(
                f"CREATE TABLE asgi_ratelimit_v1 (prefix text, key {binary}, value {binary}, "
                "expires_at bigint, PRIMARY KEY (prefix, key))"
            )
            for name, text in notes.items():
                connection.execute(
                    f"INSERT INTO asgi_ratelimit_v1 VALUES ('sample.app', {mark}, {mark}, {mark})",
                    (f"n{name}".encode(), text.encode(), 2**53 - 1),
                )
    else:
        values = {f"sample.app:{key}": text for key, text in on_redis.items()}
        server = request.getfixturevalue("shared_redis")
        with server.client() as client:
            client.mset(values)

        def remove():  # other samples have the same prefix
            server.call("DEL", *server.call("KEYS", "sample.app:*"))

        request.addfinalizer(remove)
