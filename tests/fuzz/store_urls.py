"""The target for store URLs. They are only parsed: no store is ever opened."""

import re
from urllib.parse import quote

import redis

from asgi_ratelimit.policy.store_url import StoreURL, parse_store_url

from .target import Target, text_of, words

_URL_SEEDS = [
    *(b"memory://", b"file:///var/lib/app", b"unix:///run/r.sock?db=1", b"hotkv://h.invalid:1"),
    b"redis://user:pw@[2001:db8::1]:6379/2?client_name=a",
    b"rediss://h.invalid?ssl_cert_reqs=none&ssl_check_hostname=no&ssl_ca_certs=/",
    b"redis+cluster://a.invalid:1,b.invalid:2?ssl=true",
    b"redis+sentinel://a.invalid,b.invalid:2/name/1?sentinel_password=x",
    b"sqlite:////var/lib/app/limits.db",
    b"postgresql://user:pw@a.invalid:1,[::1]/db?sslmode=require",
]
_URL_WORDS = words(
    "redis rediss valkey hotkvs unix file +cluster +sentinel :// localhost @ : / ? # , & = [ ] "
    "%00 %0a %ff %2f :0 :65536 db= ssl=true ssl=false password= username= ssl_keyfile= timeout= "
    "+unix tls_ca_file= connect_timeout= protocol= ssl_min_version= socket_keepalive= "
    "\u0663 \xb2 \u2100"
)

_PASSWORD = "s3cr3t-pw"


def check_store_urls(data: bytes) -> None:
    text = text_of(data)
    _check_password_stays_hidden(text)
    _check_any_password_can_be_written(data)
    try:
        url = parse_store_url(text)
    except ValueError:
        return
    if url.kind in ("redis", "hotkv"):
        _check_usable(url)
        if not url.path:
            assert parse_store_url(url.shown + "/").hosts == url.hosts, (
                "the log names another server"
            )


def _check_usable(url: StoreURL) -> None:
    assert url.shown.isprintable(), "it would break a log line"
    assert "\0" not in url.path
    for host, port in url.hosts:
        assert host.isprintable() and 0 < port < 65536
    assert not re.search(r":0+(,|/|$)", url.shown) or url.path or url.service, "port 0 was changed"
    options = url.options
    for value in (url.service, options.username, options.password, options.client_name):
        value.encode()
    if options.tls:
        # Making the object connects nowhere, but refuses options that it does not know.
        redis.SSLConnection(**options.tls)


def _check_password_stays_hidden(text: str) -> None:
    if _PASSWORD in text.lower():
        return
    for secret in (text.replace("://", f"://:{_PASSWORD}@", 1), f"{text}&password={_PASSWORD}"):
        if secret.endswith(_PASSWORD) and "?" not in text:
            continue
        try:
            said = repr(parse_store_url(secret))
        except ValueError as error:
            said = str(error)
        assert _PASSWORD not in said, said


def _check_any_password_can_be_written(data: bytes) -> None:
    if password := data.decode("utf-8", "ignore"):
        url = parse_store_url(f"redis://:{quote(password, safe='')}@h.invalid")
        assert (url.options.password, url.shown) == (password, "redis://h.invalid")


TARGETS = {
    "store_urls": Target(check_store_urls, _URL_SEEDS, _URL_WORDS),
}
