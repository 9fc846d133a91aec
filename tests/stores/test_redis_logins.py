"""ACL users with only the documented commands, and passwords that expire."""

import asyncio
import re
import threading
from contextlib import ExitStack, closing

import pytest

from asgi_ratelimit import ConfigError, Limiter
from asgi_ratelimit.testing import clear
from tests.support.pages import ROOT, Page
from tests.support.redis_front import Front
from tests.support.redis_servers import HOST, RedisCluster, RedisServer, SentinelProcess
from tests.support.waiting import eventually, let_connections_go_stale, until

POLICY = {"plans": {"p": "99/day"}, "store_timeout": "5s"}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return stack.enter_context(RedisServer())


@pytest.fixture
def on(stack):
    return lambda url, policy=POLICY, **options: stack.enter_context(
        closing(Limiter(policy, store=url, **options))
    )


def documented(*rows):
    page = (ROOT / "docs" / "redis.md").read_text("utf-8")
    cells = [re.search(rf"^\| {re.escape(row)} \| (.*) \|$", page, re.M)[1] for row in rows]
    # A command with a bar is in HTML, since GitHub and MkDocs escape a bar in a table differently.
    names = re.findall(r"(?:`|<code>)(.*?)(?:`|</code>)", " ".join(cells))
    return ["+" + name.replace("&#124;", "|") for name in names]


def add_user(server, *rows):
    server.call("ACL", "SETUSER", "u", "on", ">pw", "~ratelimit:*", *documented(*rows))


def uses_everything(limiter):
    decisions = [limiter.check("p", n) for n in range(9)] + [asyncio.run(limiter.acheck("p", 0))]
    limiter.reset("p", 1)
    assert not any(decision.degraded for decision in decisions)
    assert (limiter.peek("p", 1).remaining, limiter.stats("p")[0].allowed) == (99, 10)


def test_the_documented_commands_are_enough_for_one_server(server, on):
    add_user(server, "Every set-up", "A database other than 0", "`client_name`")
    limiter = on(f"redis://u:pw@{server.address}/2?client_name=api")
    uses_everything(limiter)
    server.call("CONFIG", "SET", "maxmemory", 1)
    assert limiter.check("p", "a").degraded
    server.call("CONFIG", "SET", "maxmemory", 0)
    eventually(lambda: not limiter.check("p", "a").degraded)
    clear(limiter)
    assert server.call("ACL", "LOG") == []


def test_the_documented_user_is_enough_and_matches_the_table(server, on):
    command = Page("docs/redis.md").only("text").split()
    rights = documented("Every set-up", "[`top`](operating.md#handling-an-incident)")
    assert [word for word in command if word.startswith("+")] == rights
    server.call(*command)
    limiter = on(f"redis://limiter:PASSWORD@{server.address}")
    uses_everything(limiter)
    limiter.top()
    assert server.call("ACL", "LOG") == []


def test_the_documented_commands_are_enough_for_quotas(server, on, tick, clock):
    add_user(server, "Every set-up", "[`top`](operating.md#handling-an-incident)")
    clock.advance(int(server.call("TIME")[0]) - clock())
    limiter = on(
        f"redis://u:pw@{server.address}", POLICY | {"plans": {"p": "9/month"}}, clock=clock
    )
    limiter.grant("p", "a", 5)
    assert limiter.check("p", "a").remaining == 13
    tick(11)
    assert "cmdstat_scan" in server.call("INFO", "commandstats")
    assert server.call("ACL", "LOG") == []


def test_the_documented_commands_are_enough_for_a_cluster(stack, on):
    cluster = stack.enter_context(RedisCluster())
    for node in cluster.nodes:
        add_user(node, "Every set-up", "A cluster")
    source = cluster.node_for("id:0")
    cluster.begin_move(cluster.slot_for("id:0"), next(n for n in cluster.nodes if n is not source))
    uses_everything(on(cluster.url.replace("//", "//u:pw@")))
    assert [node.call("ACL", "LOG") for node in cluster.nodes] == [[]] * 3


@pytest.mark.parametrize("has_role", [True, False], ids=["documented", "as first released"])
def test_the_documented_commands_are_enough_for_sentinel(stack, server, on, tick, has_role):
    add_user(server, "Every set-up", *["The master behind Sentinel"] * has_role)
    sentinel = stack.enter_context(SentinelProcess(f"sentinel monitor m {HOST} {server.port} 1"))
    add_user(sentinel, "The sentinels' own user")
    login = "sentinel_username=u&sentinel_password=pw"
    uses_everything(on(f"redis+sentinel://u:pw@{sentinel.address}/m?{login}"))
    tick()  # the sentinel is asked for its epoch in the background
    assert (sentinel.call("ACL", "LOG"), bool(server.call("ACL", "LOG"))) == ([], not has_role)


def test_a_missing_right_is_named(server, on, logged):
    add_user(server, "Every set-up")
    assert on(f"redis://u:pw@{server.address}/2").check("p", "a").degraded
    assert logged("it refused SELECT")


@pytest.mark.parametrize("from_file", [False, True])
def test_each_new_connection_gets_fresh_credentials(server, stack, tmp_path, from_file, tick):
    def expire(password):
        # The two passwords overlap, since a background thread may connect at any moment.
        server.call("ACL", "SETUSER", "u", "on", f">{password}", "~*", "+@all")
        current[:] = "u", password
        server.call("ACL", "SETUSER", "u", "resetpass", f">{password}")
        server.call("CLIENT", "KILL", "USER", "u")
        let_connections_go_stale()

    current = []
    (path := tmp_path / "policy.toml").write_text('store_timeout = "5s"\nplans.p = "99/day"')
    build, policy = (Limiter.from_file, path) if from_file else (Limiter, POLICY)
    url = f"redis://u:from-the-url@{server.address}"
    limiter = stack.enter_context(
        closing(build(policy, store=url, store_credentials=lambda: tuple(current)))
    )
    for n in range(2):
        expire(f"token-{n}")
        assert not limiter.check("p", "a").degraded
        expire(f"async-token-{n}")
        assert not asyncio.run(limiter.acheck("p", "a")).degraded


def test_credentials_with_no_user_name(on):
    with RedisServer("--requirepass", "pw") as server:
        assert not on(server.url, store_credentials=lambda: (None, "pw")).check("p", "a").degraded


async def test_credentials_that_block_hold_up_neither_the_loop_nor_the_request(server, on):
    fetched = threading.Event()
    policy = POLICY | {"store_timeout": "200ms"}
    limiter = on(server.url, policy, store_credentials=lambda: fetched.wait(60) and ("default", ""))
    assert (await limiter.acheck("p", "a")).degraded
    fetched.set()

    async def is_back():
        return not (await limiter.acheck("p", "a")).degraded

    await until(is_back)


def raises():
    raise RuntimeError("could not refresh s3cret")


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (raises, "store_credentials raised RuntimeError"),
        (lambda: "s3cret", "must return a user name"),
        (lambda: ("s3cret", None), "must return a user name"),
        (lambda: ("nobody", "s3cret"), "wrong or missing password"),
    ],
)
def test_faulty_credentials_are_an_outage_that_shows_no_secret(server, on, caplog, faulty, cause):
    limiter = on(server.url, store_credentials=lambda: faulty())
    assert limiter.check("p", "a").degraded

    def faulty():
        return "default", "any"

    eventually(lambda: not limiter.check("p", "a").degraded)
    assert cause in caplog.text and "s3cret" not in caplog.text


def test_a_login_that_fails_after_the_request_gave_up_is_still_logged(server, on, logged):
    policy, gave_up = POLICY | {"store_timeout": "50ms"}, threading.Event()
    limiter = on(server.url, policy, store_credentials=lambda: gave_up.wait(60) and raises())
    assert limiter.check("p", "a").degraded
    gave_up.set()
    eventually(lambda: logged("store_credentials raised RuntimeError"))


@pytest.mark.parametrize("wrong", [("user", "password"), asyncio.sleep])
def test_credentials_must_be_a_plain_function(wrong):
    with pytest.raises(ConfigError, match="store_credentials: expected a plain def"):
        Limiter("1/s", store_credentials=wrong)


def test_a_login_that_lapses_under_an_event_loop_is_reported_and_loses_no_cost(
    server, on, stack, logged
):
    class Lapsing(Front):
        """As a hosted server does when a token expires, it keeps the connection open."""

        has_lapsed = False

        def translate(self, command):
            return ["EVAL", "return {err='NOAUTH expired'}", "0"] if self.has_lapsed else command

    front = stack.enter_context(Lapsing(server))
    policy = POLICY | {"plans": {"p": "99/year"}}
    limiter = on(front.url, policy)

    async def main():
        async with limiter.hold("p", "ann", 50):
            front.has_lapsed = True

    asyncio.run(main())
    front.has_lapsed, other = False, on(server.url, policy)
    eventually(lambda: other.usage("ann")[0].used == 50)
    assert logged("authentication failed")
