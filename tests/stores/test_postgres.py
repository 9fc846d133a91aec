"""What is particular to PostgreSQL: round trips, locks, roles, poolers and a server that fails."""

import asyncio
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit.cli.connection import try_store
from asgi_ratelimit.cli.output import Failure
from asgi_ratelimit.policy.loading import load_value
from asgi_ratelimit.policy.model import Overrides
from asgi_ratelimit.runtime.io import run_blocking
from asgi_ratelimit.stores.sql import postgres_client as client
from tests.support.databases import TABLE, Database, admitted
from tests.support.pages import Page
from tests.support.postgres_server import (
    PgBouncer,
    PostgresServer,
    round_trips_of_a_check,
)
from tests.support.proxy import CountingProxy
from tests.support.threads import no_new_threads
from tests.support.waiting import eventually


@pytest.fixture
def database(shared_postgres):
    with Database.postgres(shared_postgres) as opened:
        yield opened


@pytest.fixture
def proxy(shared_postgres):
    with CountingProxy(shared_postgres) as opened:
        yield opened


@pytest.fixture
def via(database, shared_postgres):
    """`via(other)` is the database's URL at another address."""
    return lambda other: database.url.replace(shared_postgres.address, other.address)


@pytest.fixture
def role(database):
    """A role with a password, which may see the schema but create nothing in it."""
    name = f"role_{secrets.token_hex(6)}"
    [(schema,)] = database.execute("SELECT current_schema()")
    database.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'p@ss/word'")
    database.execute(f"GRANT USAGE ON SCHEMA {schema} TO {name}")
    return name


def returns(limiter):
    eventually(lambda: not limiter.check("p", "probe").degraded)


def wait_for_probes(proxy):
    before = proxy.round_trips
    eventually(lambda: proxy.round_trips >= before + 5)


def test_a_step_takes_two_round_trips(shared_postgres):
    assert round_trips_of_a_check(shared_postgres) == 2


async def test_steps_in_flight_together_share_their_round_trips(database, proxy, via, tick):
    limiter = database.limiter("40/day", store=via(proxy))
    returns(limiter)
    before, proxy.delay = proxy.round_trips, 0.05
    decisions = await asyncio.gather(*(limiter.acheck("p", "ann") for _ in range(64)))
    assert [each.remaining for each in decisions] == [*range(39, -1, -1), *[0] * 24]
    assert (proxy.round_trips - before < 16, proxy.connections) == (True, 1)


def test_the_time_is_the_servers(database, clock):
    limiter = database.limiter("1/hour", clock=clock)
    assert limiter.check("p", "ann")
    clock.advance(7200)
    assert 3500 < limiter.check("p", "ann").retry_after < 3600


def test_an_idle_limiter_sends_nothing(database, proxy, via, clock, tick):
    limiter = database.limiter(store=via(proxy), clock=clock)
    limiter.check("p", "ann")
    for _ in range(6):  # until the totals and the last poll for events have gone
        tick(0.5)
    before = proxy.round_trips
    for _ in range(6):
        tick(0.5)
    time.sleep(0.3)  # the store's own thread would probe in real time, four times a second
    assert proxy.round_trips == before


def test_a_hot_key_queues_for_longer_than_the_time_out_without_an_outage(
    database, proxy, via, tick
):
    """Each holds the row for a slow round trip, so the last waits for some three time-outs."""
    limiters = [database.limiter("20/day", "800ms", store=via(proxy)) for _ in range(24)]
    for limiter in limiters:
        returns(limiter)
    proxy.delay = 0.1
    with ThreadPoolExecutor(len(limiters)) as pool:
        decisions = list(pool.map(lambda limiter: limiter.check("p", "ann"), limiters))
    assert (sum(map(bool, decisions)), any(x.degraded for x in decisions)) == (20, False)


def test_a_row_that_stays_locked_is_one_outage(database, logged, proxy, via):
    limiter = database.limiter(timeout="200ms", store=via(proxy))
    eventually(lambda: not limiter.check("p", "ann").degraded)
    returned = len(logged("is back"))
    with database.connect() as other, other.transaction():
        other.execute(f"SELECT FROM {TABLE} WHERE key LIKE 'b%' FOR UPDATE")
        assert limiter.check("p", "ann").degraded
        wait_for_probes(proxy)
        assert len(logged("is back")) == returned
    returns(limiter)


def test_the_server_frees_the_locks_of_a_worker_that_has_stopped(database, monkeypatch, tick):
    stopped, other = database.limiter(timeout="500ms"), database.limiter()
    returns(stopped)
    stopped.stats("p")
    has_locks, may_go_on, time_in = threading.Event(), threading.Event(), client.time_in

    def stop_once(records):
        if not has_locks.is_set():
            has_locks.set()
            may_go_on.wait(30)
        return time_in(records)

    monkeypatch.setattr(client, "time_in", stop_once)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stopped.check, "p", "ann")
        has_locks.wait(30)
        decision = other.check("p", "ann")
        may_go_on.set()
    assert (decision.remaining, decision.degraded) == (99, False)


def test_a_database_whose_default_is_serializable(database):
    url = f"{database.url}%20-cdefault_transaction_isolation%3Dserializable"
    limiters = [database.limiter("50/day", store=url) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda limiter: admitted(limiter, "ann", 30), limiters)) == 50


def test_behind_pgbouncer_in_transaction_mode(database, shared_postgres, logged):
    with PgBouncer(shared_postgres) as pooler:
        options = {"store": pooler.url, "prefix": secrets.token_hex(6)}
        limiters = [database.limiter(**options) for _ in range(5)]
        with ThreadPoolExecutor(5) as pool:
            assert sum(pool.map(lambda limiter: admitted(limiter, "ann", 40), limiters)) == 100
        for _ in range(2):  # each of the pooler's connections
            assert pooler.execute("SELECT count(*) FROM pg_prepared_statements") == [(0,)]
            assert pooler.execute("SHOW statement_timeout") == [("0",)]
        database.close()
    assert not logged("unavailable")


def found_at(url):
    return try_store(load_value({"plans": {"p": "1/s"}, "store_timeout": "5s"}, Overrides(url)))


def schemas_with_the_table(server, url):
    with server.connect(url) as connection:
        query = "SELECT schemaname FROM pg_tables WHERE tablename = %s ORDER BY 1"
        return [name for (name,) in connection.execute(query, [TABLE])]


def test_a_pool_whose_other_clients_set_the_search_path(database, shared_postgres, logged):
    url = shared_postgres.new_database()
    with PgBouncer(shared_postgres, url.rpartition("/")[2]) as pooler:

        def serve_tenant(name):
            with pooler.connect() as one, pooler.connect() as other, one.transaction():
                one.execute(f"CREATE SCHEMA IF NOT EXISTS {name}; SET search_path = {name}")
                other.execute(f"SET search_path = {name}")

        workers, passed = [database.limiter("5/day", store=pooler.url) for _ in range(3)], 0
        for tenant, worker in zip("abc", workers, strict=True):
            serve_tenant(tenant)
            passed += admitted(worker, "ann", 5) + admitted(workers[0], "ann", 5)
        assert (passed, schemas_with_the_table(shared_postgres, url)) == (5, ["public"])
        assert pooler.execute("SHOW search_path") == [("c",)]
        assert not logged("unavailable")
        found = found_at(f"{pooler.url}?pgbouncer=true&schema=b")
        assert (found["proxy"], found["table"].split()[0]) == ("yes", f"b.{TABLE}")
        database.close()

        pooler.execute(f"DROP TABLE public.{TABLE}")
        serve_tenant("b")
        with pytest.raises(Failure, match="add 'schema=b' to the URL"):
            found_at(pooler.url)


@pytest.mark.parametrize(
    ("query", "schema"),
    [("options=-c+search_path%3Dx", "x"), ("schema=My%20%22App&pgbouncer=true", 'My "App')],
)
def test_a_url_that_names_the_schema(database, shared_postgres, query, schema):
    url = shared_postgres.new_database()
    with shared_postgres.connect(url) as connection:
        connection.execute('CREATE SCHEMA x; CREATE SCHEMA "My ""App"')
    assert not database.limiter(store=f"{url}?{query}").check("p", "ann").degraded
    assert schemas_with_the_table(shared_postgres, url) == [schema]


def test_of_several_hosts_the_primary_is_used(database, shared_postgres):
    _, _, query = database.url.partition("?")
    with PostgresServer() as standby:
        standby.become_standby()
        first, second = standby.address, shared_postgres.address
        urls = [
            f"postgresql://postgres@{first},{second}/postgres?{query}",
            f"postgresql+psycopg://postgres@/postgres?host={first}&host={second}&{query}",
        ]
        decisions = [database.limiter(store=url).check("p", "ann") for url in urls]
        assert [(x.remaining, x.degraded) for x in decisions] == [(99, False), (98, False)]
        assert [found_at(urls[0])[x] for x in ("proxy", "standby")] == ["no", "no"]
        with pytest.raises(Failure, match="it is a standby"):
            found_at(standby.url)


def test_a_role_that_may_not_create_tables_is_given_the_sql(database, role, logged):
    url = database.url.replace("postgres@", f"{role}:p%40ss%2Fword@")
    limiter = database.limiter(store=url)
    assert limiter.check("p", "ann").degraded
    [line] = logged("is unavailable")
    assert "permission denied" in line and "ss%2F" not in line
    fix = line[line.index("CREATE TABLE") : line.rindex(";")]
    [(schema,)] = database.execute("SELECT current_schema()")
    assert (
        fix.replace(role, "notes").replace(schema, "public").replace("; ", ";\n")
        in Page("docs/stores.md").text
    )
    database.execute(fix)
    eventually(lambda: database.limiter().peek("p", "ann").remaining == 99)


@pytest.mark.parametrize("schema_exists", [False, True])
def test_a_search_path_with_no_usable_schema_is_named(database, role, logged, schema_exists):
    if schema_exists:
        database.execute(f"CREATE SCHEMA {role}")
    url = database.url.replace("postgres@", f"{role}:p%40ss%2Fword@")
    limiter = database.limiter(store=f"{url}%20-csearch_path%3D{role}")
    assert limiter.check("p", "ann").degraded
    [line] = logged("is unavailable")
    assert "search_path" in line and "USAGE" in line and "CREATE TABLE" not in line
    database.execute(f"CREATE SCHEMA IF NOT EXISTS {role}; GRANT ALL ON SCHEMA {role} TO {role}")
    returns(limiter)


def test_store_credentials_are_asked_for_each_connection(database, role, logged):
    database.limiter().check("p", "ann")
    database.execute(f"GRANT ALL ON {TABLE} TO {role}")
    logins = [(role, "p@ss/word"), (role, "expired-secret")]
    limiter = database.limiter(store_credentials=logins.pop)
    assert limiter.check("p", "bob").degraded
    returns(limiter)
    assert logged("password authentication failed") and not logged("expired-secret")


def test_a_read_only_server_is_one_outage(database, logged, proxy, via):
    database.limiter().check("p", "ann")
    limiter = database.limiter(store=f"{via(proxy)}%20-cdefault_transaction_read_only%3Don")
    assert limiter.check("p", "ann").degraded
    wait_for_probes(proxy)
    assert logged("read-only") and not logged("is back")


def test_a_connection_that_was_closed_while_idle_is_no_outage(database, proxy, via, tick):
    limiter = database.limiter(store=via(proxy))
    limiter.check("p", "ann")
    limiter.stats("p")
    proxy.cut()
    proxy.restore()
    decision = limiter.check("p", "ann")
    assert (decision.remaining, decision.degraded) == (98, False)


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_silent_server_holds_up_only_the_first_request(database, proxy, via, is_connected):
    limiter = database.limiter("10/day", "300ms", store=f"{via(proxy)}&connect_timeout=2")
    if is_connected:
        returns(limiter)
    proxy.silent = True
    assert admitted(limiter, "ann", 1) == 1
    # With no event loop, a coroutine can finish only if it waits for nothing.
    assert sum(bool(run_blocking(limiter.acheck("p", "ann"))) for _ in range(49)) == 9
    proxy.silent = False
    eventually(lambda: database.limiter("10/day").peek("p", "ann").remaining == 0)


def test_hosts_with_shares_hold_one_limit_across_an_outage(database, proxy, via):
    hosts = [database.limiter(settings={"fallback_share": 0.5}, store=via(proxy)) for _ in range(2)]
    assert admitted(hosts[0], "ann", 20) == 20
    hosts[1].peek("p", "ann")
    proxy.cut()
    assert [admitted(host, "ann", 60) for host in hosts] == [40, 40]
    proxy.restore()
    for host in hosts:
        returns(host)
    assert [admitted(host, "ann", 9) for host in hosts] == [0, 0]


def test_a_quota_outlives_a_crash_of_the_server():
    with PostgresServer() as server, Database.postgres(server) as database:
        limiter = database.limiter("100/month")
        assert admitted(limiter, "ann", 30) == 30
        server.crash()
        assert admitted(limiter, "ann", 5) == 5
        server.start()
        observer = database.limiter("100/month")
        eventually(lambda: observer.peek("p", "ann").remaining == 65)


def test_a_process_that_can_start_no_thread_falls_back(database, caplog):
    limiter = database.limiter("3/day")
    with no_new_threads():
        assert limiter.check("p", "ann").degraded
        assert admitted(limiter, "ann", 5) == 2
        assert "is unavailable: can't start new thread" in caplog.text
        limiter.close()
    decision = limiter.check("p", "ann")
    assert (decision.allowed, decision.degraded) == (False, False)
