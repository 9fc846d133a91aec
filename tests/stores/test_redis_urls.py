"""URLs as they are pasted from other programs' settings."""

from contextlib import closing
from functools import partial

import pytest

from asgi_ratelimit import ConfigError, Limiter
from tests.packaging.test_redis_py import reached
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.redis_servers import RedisServer, SentinelProcess
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    "option",
    [
        "health_check_interval=30",
        "max_connections=1",
        "protocol=3",
        "decode_responses=True",
        "retry_on_timeout=true",
        "encoding=utf-8",
        "read_from_replicas=true",
    ],
)
def test_an_option_that_cannot_apply_is_ignored_with_one_line(shared_redis, logged, option):
    limiter = Limiter(
        {"plans": {"p": "99/s"}, "store_timeout": "5s"}, store=f"{shared_redis.url}?{option}"
    )
    assert not any(limiter.check("p", "a").degraded for _ in range(2))
    limiter.close()
    [line] = logged("ignored")
    assert line.endswith(option.partition("=")[0])


def test_options_that_apply_are_honoured_in_silence(logged):
    with RedisServer("--requirepass", "a+b%25c") as server:
        query = "db=2&password=a+b%2525c&client_name=api&socket_keepalive=True&connect_timeout=2"
        limiter = Limiter(
            {"plans": {"p": "9/day"}, "store_timeout": "5s"}, store=f"{server.url}?{query}"
        )
        assert not limiter.check("p", "a").degraded
        clients = {(each["name"], each["db"]) for each in server.client().client_list()}
        limiter.close()
    assert ("api", "2") in clients and not logged("ignored")


@pytest.mark.parametrize("scheme", ["redis+unix", "valkey+unix", "redis+socket"])
def test_other_spellings_of_a_unix_socket(scheme):
    with RedisServer(unix=True) as server:
        assert reached(f"{scheme}://{server.socket_path}?virtual_host=3") == [True, True]
        assert server.client(db=3).dbsize()


@pytest.mark.parametrize("option", ["db", "virtual_host"])
def test_a_url_names_one_database(option):
    Limiter("9/day", store=f"redis://localhost/1?{option}=1")
    with pytest.raises(ConfigError, match="different databases"):
        Limiter("9/day", store=f"redis://localhost/0?{option}=1")


def test_the_tls_options_of_hotkvs_own_client():
    with HotKVStandIn(tls=True) as server:
        trusting = f"hotkv://{server.address}?tls_ca_file={server.ca_file}"
        assert reached(trusting) == [True, True]
        assert reached(f"{trusting}&tls_server_hostname=localhost") == [True, True]
        assert reached(f"{trusting}&tls_server_hostname=other.example") == [False, False]
        assert reached(f"{server.url}?tls_insecure_skip_verify=true") == [True, True]


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("health_check_intervall=1", "did you mean 'health_check_interval'"),
        ("tls_cafile=/", "did you mean 'tls_ca_file'"),
        ("socket_keepalive=flase", "must be 'true' or 'false'"),
        ("socket_connect_timeout=soon", "socket_connect_timeout"),
        ("connect_timeout=nan", "above 0"),
        ("command_timeout=1", "set 'store_timeout'"),
        ("ssl=true&ssl_validate_ocsp=true", "not safe to ignore"),
        ("host=elsewhere.invalid", "is unknown"),
        ("tls_ca_file=/no/such/file", "does not exist"),
    ],
)
def test_a_wrong_option_is_an_error(query, advice):
    with pytest.raises(ConfigError, match=advice):
        Limiter("1/s", store=f"redis://h.invalid?{query}")


@pytest.mark.parametrize(
    ("server", "url", "advice"),
    [
        (partial(RedisServer, tls=True), "rediss://{}", "set ssl_ca_certs"),
        (partial(RedisServer, tls=True), "redis://{}", "needs TLS"),
        (RedisServer, "rediss://{}?socket_connect_timeout=1", "the port speaks TLS"),
        (SentinelProcess, "redis://{}", "it is a sentinel"),
    ],
    ids=["private authority", "TLS left out", "TLS not offered", "sentinel"],
)
def test_a_url_that_does_not_suit_the_server_is_explained(logged, server, url, advice):
    policy = {"plans": {"p": "9/day"}, "store_timeout": "250ms"}
    with server() as running:
        store = url.format(running.address)
        with closing(Limiter(policy, store=store)) as limiter:
            assert limiter.check("p", "a").degraded
            eventually(lambda: logged(advice))
