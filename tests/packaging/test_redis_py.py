"""What differs between the supported versions of redis-py, and must not differ for us."""

import asyncio
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization

from asgi_ratelimit import Limiter
from tests.support.redis_servers import RedisServer


def reached(url, timeout="5s"):
    """Whether a sync call and an async call get through. Apart, or they would share a breaker."""
    sync, in_loop = (
        Limiter({"plans": {"p": "99/hour"}, "store_timeout": timeout}, store=url) for _ in range(2)
    )
    decisions = [sync.check("p", "a"), asyncio.run(in_loop.acheck("p", "a"))]
    sync.close()
    in_loop.close()
    return [not decision.degraded for decision in decisions]


def test_a_certificate_for_another_host_is_refused_unless_the_url_says_otherwise():
    with RedisServer(tls=True, names=["other.example"]) as server:
        url = f"{server.url}?ssl_ca_certs={server.ca_file}"
        assert reached(url) == [False, False]
        assert reached(f"{url}&ssl_check_hostname=false") == [True, True]
        assert reached(f"{server.url}?ssl_check_hostname=false") == [False, False]
        assert reached(f"{server.url}?ssl_cert_reqs=none") == [True, True]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl names the files of a CA folder")
def test_a_folder_of_authorities(tmp_path):
    with RedisServer(tls=True) as server:
        shutil.copy(server.ca_file, tmp_path)
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
        assert reached(f"{server.url}?ssl_ca_path={tmp_path}") == [True, True]


def test_a_client_certificate_with_an_encrypted_key(tmp_path):
    with RedisServer(tls=True) as server:
        server.call("CONFIG", "SET", "tls-ca-cert-file", server.ca_file)
        server.call("CONFIG", "SET", "tls-auth-clients", "yes")
        issued = server.authority.issue_cert("client.example")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        (tmp_path / "key").write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.BestAvailableEncryption(b"s3cret"),
            )
        )
        url = f"{server.url}?ssl_ca_certs={server.ca_file}"
        assert reached(url) == [False, False]
        url += f"&ssl_certfile={tmp_path}/cert&ssl_keyfile={tmp_path}/key&ssl_password=s3cret"
        assert reached(url) == [True, True]


def test_a_replaced_authority_is_read_again(tmp_path):
    for _ in range(2):
        with RedisServer(tls=True) as server:
            shutil.copy(server.ca_file, tmp_path / "ca")
            assert reached(f"{server.url}?ssl_ca_certs={tmp_path}/ca") == [True, True]


def test_a_frozen_server_on_a_unix_socket_times_out():
    with RedisServer(unix=True) as server:
        server.freeze()
        assert reached(server.url, timeout="50ms") == [False, False]


def test_nothing_is_sent_on_connecting():
    with RedisServer() as server, server.client() as client:
        client.config_resetstat()  # forgets this client's own greeting
        assert reached(server.url) == [True, True]
        sent = {name.removeprefix("cmdstat_") for name in client.info("commandstats")}
        errors = set(client.info("errorstats"))
    assert not {name for name in sent if name.startswith(("client", "hello"))}
    assert errors <= {"errorstat_NOSCRIPT"}
