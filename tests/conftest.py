import logging
from unittest import mock

import pytest

from asgi_ratelimit import Limiter
from asgi_ratelimit.admission.engine import Engine
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from asgi_ratelimit.runtime.threads import ticked_by_hand
from asgi_ratelimit.testing import FakeClock
from tests.support.databases import open_database
from tests.support.lua54 import Lua54Server
from tests.support.postgres_server import PostgresServer
from tests.support.redis_servers import RedisCluster, RedisServer, ValkeyServer
from tests.support.sites import SITES
from tests.support.stores import SQL, STORES, open_store
from tests.support.waiting import stay_clear_of_midnight

# These test what lies above the store. SQLite and PostgreSQL decide with the same code as memory.
_NOT_ON_SQL = (
    "tests/http/test_field_cases.py",
    "tests/identity/",
    "tests/integrations/",
    "tests/routing/",
)


def pytest_collection_modifyitems(items):
    def is_on_sql(item):
        return hasattr(item, "callspec") and item.callspec.params.get("store") in SQL

    items[:] = [x for x in items if not (x.nodeid.startswith(_NOT_ON_SQL) and is_on_sql(x))]


@pytest.fixture(autouse=True)
def within_one_day():
    """No quota's period ends in the middle of a test."""
    stay_clear_of_midnight()


@pytest.fixture(autouse=True)
def engines_to_close():
    """Until a dropped limiter is collected, it polls its stopped server and logs that in later
    tests. So all are kept and closed. A test of collection empties this list."""
    made, plain = [], Engine.__init__

    def noting(engine, *arguments):
        plain(engine, *arguments)
        made.append(engine)

    with mock.patch.object(Engine, "__init__", noting):
        yield made
    for engine in made:
        run_blocking(engine.close(BLOCKING))


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def tick(clock):
    """Stops background work from running by itself. `tick(seconds=0)` advances the fake clock,
    and runs one round of every limiter's background tasks."""
    with ticked_by_hand() as run_rounds:

        def advance_and_run(seconds=0):
            clock.advance(seconds)
            run_rounds()

        yield advance_and_run


@pytest.fixture(scope="session")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_valkey():
    with ValkeyServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_lua54():
    with Lua54Server() as server:
        yield server


@pytest.fixture(scope="session")
def shared_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=STORES)
def store(request, caplog):
    """Each kind of store, on the fake clock. `store.limiter(policy)` builds a limiter on it."""
    with open_store(request.param, request) as opened:
        yield opened
    # The fallback would otherwise let a broken store pass every test.
    assert not [r.message for r in caplog.get_records("call") if "unavailable" in r.message]


@pytest.fixture(params=SQL)
def database(request):
    """An empty SQLite or PostgreSQL, on the real clock. `database.limiter(plan)` uses it."""
    with open_database(request.param, request) as opened:
        yield opened


@pytest.fixture(params=SITES)
def site(request):
    """`site(limiter)` gives an app and its client, once under ASGI and once under WSGI."""
    return SITES[request.param]


@pytest.fixture
def make(clock):
    """Builds a limiter in memory on the fake clock, for tests to which the store is all one."""
    return lambda policy, **options: Limiter(policy, store="memory://", clock=clock, **options)


@pytest.fixture
def logged(caplog):
    """`logged(text)` gives the limiter's log lines that contain the text."""
    caplog.set_level(logging.INFO, "asgi_ratelimit")
    return lambda text="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "asgi_ratelimit" and text in record.getMessage()
    ]
