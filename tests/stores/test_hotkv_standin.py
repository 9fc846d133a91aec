"""The HotKV stand-in, checked through the client that HotKV's makers publish."""

import contextlib
import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import hotkv
import pytest
import redis

from tests.support.hotkv_standin import (
    CONTRARY,
    LIKELY,
    HotKVStandIn,
    HotKVStandInCluster,
    Readings,
)
from tests.support.redis_servers import RedisServer

BUCKETS = [{"algo": "token_bucket", "refill": 0.5}, {"algo": "leaky_bucket", "drain": 0.5}]


class Clock:
    now = 1_800_000_000.0  # On a minute boundary.

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack):
    def connect(server, **options):
        client = hotkv.from_url(server.url, decode_responses=True, **options)
        stack.callback(client.close)
        return client

    return connect


@pytest.fixture
def start(stack, clock):
    return lambda **options: stack.enter_context(HotKVStandIn(clock=clock, **options))


@pytest.fixture(params=[LIKELY, CONTRARY], ids=["likely", "contrary"])
def server(request, start):
    return start(readings=request.param)


@pytest.fixture(params=[False, True], ids=["resp2", "resp3"])
def client(request, server, connect):
    """Known behaviour must hold under both readings and both protocols."""
    yield connect(server, resp3=request.param)
    assert server.relied_on_unknown == []


@pytest.fixture
def reading(start, connect):
    return lambda **answers: connect(start(readings=Readings(**answers)))


def send(client, line):
    """The reply to a command, without the client's conversions."""
    verb, *arguments = line.split()
    return client.execute_command(verb.lower(), *arguments)


class TestGcra:
    def test_the_published_example(self, client):
        assert send(client, "GCRA.LIMIT ratelimit:user:42 60000 10") == [0, 10, 9, -1, 6000]

    def test_admits_a_burst_and_then_one_per_interval(self, client, clock):
        remaining = [client.gcra_limit("k", 60000, 10).remaining for _ in range(10)]
        assert remaining == list(range(9, -1, -1))
        assert client.gcra_limit("k", 60000, 10) == (True, 10, 0, 6000, 60000)
        clock.now += 5.999999
        assert client.gcra_limit("k", 60000, 10).denied
        clock.now += 0.000001
        assert client.gcra_limit("k", 60000, 10).allowed

    def test_an_interval_that_is_not_whole_loses_nothing(self, client, clock):
        for _ in range(3):
            assert [client.gcra_limit("k", 1000, 7).allowed for _ in range(8)].count(True) == 7
            clock.now += 1

    def test_a_refusal_changes_nothing(self, client):
        assert client.gcra_limit("k", 60000, 10, 7).remaining == 3
        assert client.gcra_limit("k", 60000, 10, 4) == (True, 10, 3, 6000, 42000)
        assert client.gcra_limit("k", 60000, 10, 3).allowed

    def test_reset_counts_the_keys_that_had_state(self, client):
        client.gcra_limit("a", 60000, 1)
        client.gcra_limit("b", 60000, 1)
        assert client.gcra_reset("a", "b", "c") == 2
        assert client.gcra_limit("a", 60000, 1).allowed


class TestNamedLimiters:
    def test_remaining_is_after_the_call_and_current_before(self, client):
        assert client.ratelimit_create("plan:free_v-1", 3, 60000)
        reply = send(client, "RATELIMIT.CHECK plan:free_v-1 k")
        assert reply == [1, 2, 0, 3, 0]
        assert type(reply[0]) is int
        assert client.ratelimit_check("plan:free_v-1", "k") == (True, 1, 0, 3, 1)

    def test_a_refusal_consumes_nothing_and_totals_count_cost(self, client):
        client.ratelimit_create("n", 100, 60000)
        assert client.ratelimit_check("n", "k", cost=90).allowed
        refusal = client.ratelimit_check("n", "k", cost=20)
        assert (refusal.allowed, refusal.remaining) == (False, 10)
        assert refusal.retry_after_ms >= 60000
        assert client.ratelimit_check("n", "k", cost=10).allowed
        assert client.ratelimit_stats("n") == {
            "name": "n",
            "algo": "sliding_window",
            "limit": 100,
            "window_ms": 60000,
            "unique_keys": 1,
            "total_allowed": 100,
            "total_denied": 1,
        }

    @pytest.mark.parametrize("options", BUCKETS)
    def test_buckets_admit_the_limit_at_once_and_recover_per_second(self, client, clock, options):
        client.ratelimit_create("n", 5, 60000, **options)
        assert client.ratelimit_check("n", "k", cost=5).allowed
        assert client.ratelimit_check("n", "k") == (False, 0, 2000, 5, 5)
        clock.now += 2
        assert client.ratelimit_check("n", "k") == (True, 0, 0, 5, 4)
        clock.now += 3600
        assert client.ratelimit_peek("n", "k").remaining == 5

    @pytest.mark.parametrize("options", [{}, *BUCKETS])
    @pytest.mark.parametrize("cost", [1, 4, 7])
    def test_the_stated_wait_is_right_to_the_millisecond(self, client, clock, options, cost):
        client.ratelimit_create("n", 7, 1000, **options)
        for _ in range(30):
            clock.now += 0.0373
            if not (reply := client.ratelimit_check("n", "k", cost=cost)).allowed:
                clock.now += (reply.retry_after_ms - 1) / 1000
                assert not client.ratelimit_check("n", "k", cost=cost).allowed
                clock.now += 0.002
                assert client.ratelimit_check("n", "k", cost=cost).allowed
        assert client.ratelimit_stats("n")["total_denied"] > 0

    def test_a_rate_must_be_above_zero(self, client):
        with pytest.raises(hotkv.ResponseError):
            send(client, "RATELIMIT.CREATE n 5 1000 ALGO token_bucket REFILL 0")

    def test_peek_charges_nothing(self, client):
        client.ratelimit_create("n", 3, 60000)
        client.ratelimit_check("n", "k")
        assert [client.ratelimit_peek("n", "k") for _ in range(2)] == [(True, 2, 0, 3, 1)] * 2

    def test_reset_frees_one_key(self, client):
        client.ratelimit_create("n", 1, 60000)
        for key in "ab":
            client.ratelimit_check("n", key)
        assert client.ratelimit_reset("n", "a")
        assert [client.ratelimit_check("n", key).allowed for key in "ab"] == [True, False]

    def test_list_drop_and_forget(self, server, client):
        for name in "ab":
            client.ratelimit_create(name, 1, 1000)
        assert client.ratelimit_drop("a")
        assert client.ratelimit_list() == ["b"]
        server.forget_limiters()
        assert client.ratelimit_list() == []

    @pytest.mark.parametrize(
        "line", ["CREATE n 1 1", "CHECK n k", "PEEK n k", "RESET n k", "STATS n", "DROP n", "LIST"]
    )
    def test_need_a_licence_though_gcra_does_not(self, start, connect, line):
        client = connect(start(licensed=False))
        with pytest.raises(hotkv.NotLicensedError):
            send(client, f"RATELIMIT.{line}")
        assert client.gcra_limit("k", 1000, 1).allowed


class TestReadings:
    def test_the_two_presets_disagree_on_everything(self):
        pairs = zip(dataclasses.astuple(LIKELY), dataclasses.astuple(CONTRARY), strict=True)
        assert all(likely != contrary for likely, contrary in pairs)

    def test_a_misspelt_answer_is_refused(self):
        with pytest.raises(ValueError, match="sliding_window"):
            Readings(sliding_window="logs")

    @pytest.mark.parametrize(
        ("question", "answer", "line", "reply"),
        [
            ("count_zero", "peek", "GCRA.LIMIT k 3000 3 0", [0, 3, 1, -1, 2000]),
            ("count_above_burst", "deny", "GCRA.LIMIT k 3000 3 4", [1, 3, 1, 3000, 2000]),
            ("negative_count", "refund", "GCRA.LIMIT k 3000 3 -1", [0, 3, 2, -1, 1000]),
            ("negative_count", "refund", "RATELIMIT.CHECK n k COST -1", [1, 2, 0, 3, 2]),
            ("cost_zero", "peek", "RATELIMIT.CHECK n k COST 0", [1, 1, 0, 3, 2]),
            ("check_unknown_name", "allow", "RATELIMIT.CHECK other k", [1, 0, 0, 0, 0]),
            ("create_existing", "wipe", "RATELIMIT.CREATE n 3 3000", "OK"),
        ],
    )
    def test_an_answer_or_an_error(self, reading, question, answer, line, reply):
        lenient, strict = reading(**{question: answer}), reading(**{question: "error"})
        for client in (lenient, strict):
            client.gcra_limit("k", 3000, 3, 2)
            client.ratelimit_create("n", 3, 3000)
            client.ratelimit_check("n", "k", cost=2)
        assert send(lenient, line) == reply
        with pytest.raises(hotkv.ResponseError):
            send(strict, line)

    def test_a_second_create_may_wipe_the_counts(self, reading):
        client = reading(create_existing="wipe")
        for _ in range(2):
            client.ratelimit_create("n", 1, 1000)
            assert client.ratelimit_check("n", "k").allowed

    @pytest.mark.parametrize(
        ("answers", "text"),
        [
            ({}, "not found"),
            ({"error_texts": "opaque"}, "rejected"),
            ({"check_unknown_name": "opaque_error"}, "rejected"),
        ],
    )
    def test_error_texts(self, reading, answers, text):
        with pytest.raises(hotkv.ResponseError, match=text):
            reading(**answers).ratelimit_check("n", "k")

    def test_a_full_server_refuses_create_in_the_words_used_for_a_duplicate(self, start, connect):
        client = connect(start(max_limiters=1))
        client.ratelimit_create("a", 1, 1000)
        for name in "ab":
            with pytest.raises(hotkv.ResponseError, match="already exists or limit reached"):
                client.ratelimit_create(name, 1, 1000)

    @pytest.mark.parametrize(("answer", "allowed"), [("key", True), ("apart", False)])
    def test_del_on_gcra_state(self, reading, answer, allowed):
        client = reading(gcra_state=answer)
        client.gcra_limit("k", 1000, 1)
        client.delete("k")
        assert client.gcra_limit("k", 1000, 1).allowed is allowed

    @pytest.mark.parametrize(("answer", "names"), [("forget", []), ("survive", ["n"])])
    def test_restart(self, start, connect, answer, names):
        server = start(readings=Readings(restart=answer))
        connect(server).ratelimit_create("n", 1, 1000)
        server.stop()
        with pytest.raises(hotkv.ConnectionError):
            connect(server).ping()
        server.start()
        assert connect(server).ratelimit_list() == names

    @pytest.mark.parametrize(("answer", "remaining"), [("log", 10), ("estimate", 5)])
    def test_sliding_window(self, reading, clock, answer, remaining):
        client = reading(sliding_window=answer)
        client.ratelimit_create("n", 10, 60000)
        client.ratelimit_check("n", "k", cost=10)
        clock.now += 90
        assert client.ratelimit_peek("n", "k").remaining == remaining

    @pytest.mark.parametrize(("answer", "wait"), [("down", 0), ("up", 1)])
    def test_a_refusal_may_say_zero(self, reading, clock, answer, wait):
        client = reading(retry_rounding=answer)
        client.gcra_limit("k", 1000, 1)
        clock.now += 0.9995
        assert send(client, "GCRA.LIMIT k 1000 1")[:4] == [1, 1, 0, wait]

    @pytest.mark.parametrize(("answer", "kind"), [("flat", list), ("map", dict)])
    def test_stats_shape(self, reading, answer, kind):
        client = reading(stats_shape=answer)
        client.ratelimit_create("n", 1, 1000)
        assert isinstance(send(client, "RATELIMIT.STATS n"), kind)

    @pytest.mark.parametrize(
        ("answer", "wait"), [("limit_per_window", 6000), ("one_per_second", 1000)]
    )
    def test_missing_rate(self, reading, answer, wait):
        client = reading(missing_rate=answer)
        client.ratelimit_create("n", 10, 60000, algo="token_bucket")
        client.ratelimit_check("n", "k", cost=10)
        assert client.ratelimit_check("n", "k").retry_after_ms == wait

    @pytest.mark.parametrize(
        "line",
        [
            "gcra.limit k 1000 3 0",
            "gcra.limit k 1000 3 -1",
            "gcra.limit k 1000 3 4",
            "gcra.limit k 0 3",
            "ratelimit.check n k COST 0",
            "ratelimit.check n k COST -1",
            "ratelimit.create n 3 1000 ALGO token_bucket",
            "ratelimit.create n 3 1000 ALGO leaky_bucket REFILL 1",
            "ratelimit.create n 3 1000 ALGO token_bucket REFILL 1e-05",
            "ratelimit.create n.1 3 1000 ALGO token_bucket",
            "ratelimit.stats {n}",
        ],
    )
    def test_reliance_on_the_unknown_is_recorded_once(self, server, connect, line):
        with contextlib.suppress(hotkv.ResponseError):
            send(connect(server), line)
        assert server.relied_on_unknown == [line.split()]


class TestServer:
    def test_info_names_both_versions(self, client):
        info = send(client, "INFO")
        assert "hotkv_version:" in info
        assert "redis_version:" in info

    def test_time_is_the_given_clock(self, client, clock):
        clock.now += 0.25
        assert send(client, "TIME") == ["1800000000", "250000"]

    @pytest.mark.parametrize("line", ["EVAL return 0", "EVALSHA abc 0", "SCRIPT LOAD return"])
    def test_has_no_lua_by_default(self, client, line):
        with pytest.raises(hotkv.ResponseError, match="unknown command"):
            send(client, line)

    def test_ordinary_keys_expire(self, client, clock):
        assert send(client, "SET s 1 NX PX 1000") == "OK"
        assert send(client, "SET s 2 NX") is None
        assert [send(client, "HINCRBY h f 2") for _ in range(2)] == [2, 4]
        assert send(client, "PEXPIRE h 2000") == 1
        assert client.get("s") == "1"
        clock.now += 1
        assert client.get("s") is None
        assert send(client, "HMGET h f g") == ["4", None]
        clock.now += 1
        assert client.delete("h") == 0

    @pytest.mark.parametrize("resp3", [False, True])
    def test_passes_scripts_and_ordinary_commands_on(self, stack, start, connect, resp3):
        backend = stack.enter_context(RedisServer("--requirepass", "behind"))
        client = connect(start(redis=backend), resp3=resp3, db=2)
        script = "return {redis.call('INCR', KEYS[1]), {'a'}, false}"
        digest = client.script_load(script)
        assert send(client, f"EVALSHA {digest} 1 k") == [1, ["a"], None]
        with backend.client(db=2) as direct:
            assert direct.get("k") == b"1"
        with pytest.raises(hotkv.NoScriptError):
            send(client, f"EVALSHA {'0' * 40} 0")
        assert client.gcra_limit("g", 1000, 1).allowed

    @pytest.mark.parametrize("resp3", [False, True])
    def test_password_and_tls(self, start, connect, resp3):
        server = start(password="secret", tls=True)
        options = {"tls_ca_file": server.ca_file, "resp3": resp3}
        assert server.url.startswith("hotkvs://")
        with pytest.raises(hotkv.AuthenticationError):
            connect(server, password="wrong", **options).ping()
        with pytest.raises(hotkv.NoAuthError):
            connect(server, **options).ping()
        assert connect(server, password="secret", **options).ping()

    def test_pipelined_commands_may_be_split_anywhere(self, start):
        server = start()
        ping = b"*2\r\n$4\r\nPING\r\n$2\r\n\r\n\r\n"
        for cut in range(len(ping)):
            address = ("127.0.0.1", server.port)
            with socket.create_connection(address, 5) as raw, raw.makefile("rb") as replies:
                raw.sendall(ping * 2 + ping[:cut])
                assert replies.read(16) == b"$2\r\n\r\n\r\n" * 2
                raw.sendall(ping[cut:])
                assert replies.read(8) == b"$2\r\n\r\n\r\n"
        assert server.commands == [["PING", "\r\n"]] * 3 * len(ping)

    def test_is_atomic_across_connections(self, start, connect):
        client = connect(start())
        client.ratelimit_create("n", 150, 60000)

        def attempt(_):
            gcra = client.gcra_limit("k", 60000, 150)
            return gcra.allowed, client.ratelimit_check("n", "k").allowed

        with ThreadPoolExecutor(8) as pool:
            outcomes = list(pool.map(attempt, range(400)))
        assert [sum(column) for column in zip(*outcomes, strict=True)] == [150, 150]


class TestCluster:
    @pytest.fixture
    def cluster(self, stack, clock):
        return stack.enter_context(HotKVStandInCluster(clock=clock))

    @pytest.fixture
    def router(self, stack, cluster):
        router = hotkv.ClusterHotKV([("127.0.0.1", cluster.nodes[0].port)], decode_responses=True)
        stack.callback(router.close)
        return router

    def test_gcra_is_routed_by_key(self, cluster, router):
        keys = ["a", "b", "c", "x{a}y", "{}a", "{a"]
        for key in keys:
            assert router.gcra_limit(key, 1000, 1).allowed
            holders = [n for n in cluster.nodes if any(key in sent for sent in n.commands)]
            assert holders == [cluster.node_for(key)]
        assert {cluster.node_for(key) for key in keys} == set(cluster.nodes)

    def test_a_limiter_lives_on_the_node_that_owns_its_name(self, cluster, router, connect):
        router.ratelimit_create("n", 1, 1000)
        assert all(router.ratelimit_check("n", key).allowed for key in "abc")
        for node in cluster.nodes:
            assert connect(node).ratelimit_list() == ["n"] * (node is cluster.node_for("n"))

    def test_a_moved_slot_redirects_and_keeps_its_state(self, cluster, router, connect):
        router.gcra_limit("a", 1000, 1)
        former = cluster.node_for("a")
        cluster.move_slots([cluster.slot_for("a")], cluster.node_for("b"))
        with pytest.raises(hotkv.MovedError):
            connect(former).gcra_limit("a", 1000, 1)
        assert router.gcra_limit("a", 1000, 1).denied

    def test_keys_of_one_command_must_share_a_slot(self, cluster, connect):
        with pytest.raises(hotkv.CrossSlotError):
            connect(cluster.node_for("a")).gcra_reset("a", "b")

    def test_redis_py_must_be_told_the_node(self, cluster):
        command = ("GCRA.LIMIT", "a", 1000, 1)
        with redis.RedisCluster("127.0.0.1", cluster.nodes[0].port) as client:
            with pytest.raises(redis.RedisError):
                client.execute_command(*command)
            node = client.get_node_from_key("a")
            assert client.execute_command(*command, target_nodes=node) == [0, 1, 0, -1, 1000]
