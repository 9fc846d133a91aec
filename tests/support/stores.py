"""Every kind of store, set up so that one test can run on them all."""

import contextlib
import os
import secrets
from unittest import mock

import pytest

from asgi_ratelimit import Limiter
from asgi_ratelimit.stores.redis import script
from tests.support.hotkv_standin import HotKVStandIn

EMBEDDED = ["memory", "file"]
SQL = ["sqlite", "postgres"]
SCRIPTED = [*EMBEDDED, *SQL, "redis", "valkey", "cluster"]
REAL_HOTKV = ["hotkv-real"] if os.environ.get("HOTKV_URL") else []
STORES = [*SCRIPTED, "hotkv", *REAL_HOTKV]


def only_on(kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


# For tests that need time to stand still, which a real server's does not.
on_the_fake_clock = only_on([*SCRIPTED, "hotkv"])


class Store:
    def __init__(self, kind, url, clock):
        self.kind = kind
        self.url = url
        self.is_hotkv = kind.startswith("hotkv")
        self.prefix = f"test-{secrets.token_hex(6)}"
        self._clock = clock
        self._limiters = []

    def limiter(self, policy, **options):
        if not isinstance(policy, dict):
            policy = {"plans": {"default": policy}}
        # A loaded test machine must not pass for an outage.
        policy = {"store_timeout": "5s", **policy}
        options = {"store": self.url, "prefix": self.prefix, "clock": self._clock, **options}
        self._limiters.append(Limiter(policy, **options))
        return self._limiters[-1]

    def advance(self, seconds):
        if self.kind == "hotkv-real":
            pytest.skip("a real server's clock cannot be moved")
        self._clock.advance(seconds)

    def about(self, seconds):
        """Exact, but for HotKV, which answers in milliseconds and may be on a real clock."""
        slack = {"hotkv": 0.002, "hotkv-real": 0.5}.get(self.kind, 1e-9)
        return pytest.approx(seconds, abs=slack)

    def close(self):
        for limiter in self._limiters:
            limiter.close()


@contextlib.contextmanager
def open_store(kind, request):
    clock = request.getfixturevalue("clock")
    with contextlib.ExitStack() as stack:
        if kind == "memory":
            url = "memory://"
        elif kind == "file":
            url = f"file://{request.getfixturevalue('tmp_path')}/store"
        elif kind == "sqlite":
            url = f"sqlite:///{request.getfixturevalue('tmp_path')}/limits.db"
        elif kind == "postgres":
            url = request.getfixturevalue("shared_postgres").url
            stack.enter_context(postgres_on(clock))
        elif kind == "hotkv-real":
            url = os.environ["HOTKV_URL"]
        else:
            server = request.getfixturevalue(f"shared_{'redis' if kind == 'hotkv' else kind}")
            if kind == "hotkv":
                server = stack.enter_context(HotKVStandIn(clock=clock, redis=server))
            url = server.url
            stack.enter_context(lua_on(clock))
        store = Store(kind, url, clock)
        stack.callback(store.close)
        yield store


def postgres_on(clock):
    """Make the store take the time from `clock`, in place of the server's."""
    return mock.patch(
        "asgi_ratelimit.stores.sql.postgres_client.time_in", lambda _: round(clock() * 1e6)
    )


@contextlib.contextmanager
def lua_on(clock):
    """Make the script read `clock` in place of TIME, and keep its keys from really expiring."""
    source = script.SOURCE
    for real, fake in {
        "redis.call('TIME')": "{ 0, table.remove(ARGV) }",
        "/ 1000 + 2)": "/ 1000 + 600000)",
    }.items():
        assert source.count(real) == 1
        source = source.replace(real, fake)
    plain = script.Script.command

    def with_time(*arguments):
        return (*plain(*arguments), round(clock() * 1e6))

    with (
        mock.patch.object(script, "SOURCE", source),
        mock.patch.object(script.Script, "command", with_time),
    ):
        yield
