"""A database of either kind, with a second way in for the test."""

import contextlib
import secrets
import sqlite3

from asgi_ratelimit import Limiter

TABLE = "asgi_ratelimit_v1"


class Database(contextlib.ExitStack):
    def __init__(self, url, connect):
        super().__init__()
        self.url = url
        self.kind = "sqlite" if url.startswith("sqlite") else "postgres"
        self._connect = connect

    @classmethod
    def sqlite(cls, path):
        return cls(
            f"sqlite:///{path}", lambda: sqlite3.connect(path, timeout=20, isolation_level=None)
        )

    @classmethod
    def postgres(cls, server):
        """An empty schema, which is far quicker to make than a database."""
        schema = f"test_{secrets.token_hex(6)}"
        server.execute(f"CREATE SCHEMA {schema}")
        url = f"{server.url}?options=-csearch_path%3D{schema}"
        return cls(url, lambda: server.connect(url))

    def limiter(self, plan="100/day", timeout="5s", settings=(), **options):
        policy = {"plans": {"p": plan}, "store_timeout": timeout, **dict(settings)}
        limiter = Limiter(policy, **{"store": self.url, **options})
        return self.enter_context(contextlib.closing(limiter))

    def connect(self):
        return contextlib.closing(self._connect())

    def execute(self, statement, *parameters):
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def rows(self):
        [(count,)] = self.execute(f"SELECT count(*) FROM {TABLE}")
        return count

    @contextlib.contextmanager
    def locked(self):
        with self.connect() as other:
            other.execute("BEGIN EXCLUSIVE" if self.kind == "sqlite" else "BEGIN")
            if self.kind == "postgres":
                other.execute(f"LOCK TABLE {TABLE}")
            yield
            other.execute("ROLLBACK")


def open_database(kind, request):
    if kind == "sqlite":
        return Database.sqlite(request.getfixturevalue("tmp_path") / "limits.db")
    return Database.postgres(request.getfixturevalue("shared_postgres"))


def admitted(limiter, key, count):
    return sum(bool(limiter.check("p", key)) for _ in range(count))
