"""Store URLs. No message here repeats a URL, since it may hold a password."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from ..core.errors import suggest
from .no_break_spaces import as_plain_spaces

Kind = Literal["default", "memory", "file", "redis", "hotkv"]
Layout = Literal["single", "cluster", "sentinel"]

# scheme -> kind, TLS
_SERVERS: dict[str, tuple[Kind, bool]] = {
    "redis": ("redis", False),
    "rediss": ("redis", True),
    "valkey": ("redis", False),
    "valkeys": ("redis", True),
    "hotkv": ("hotkv", False),
    "hotkvs": ("hotkv", True),
}
_LAYOUTS: dict[str, Layout] = {"": "single", "cluster": "cluster", "sentinel": "sentinel"}
_SCHEMES = {"memory", "file", "unix", *_SERVERS, "redis+cluster", "hotkv+cluster", "redis+sentinel"}
_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = {*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname", "ssl_password"}
_OPTIONS = {"db", "username", "password", "client_name", "ssl", *_TLS_OPTIONS}
_SENTINEL_OPTIONS = {"sentinel_username", "sentinel_password"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ENCODE = "percent-encode any of / ? # @ , in a password"


@dataclass(frozen=True)
class StoreURL:
    kind: Kind = "default"
    # The URL without credentials or options, for logs.
    shown: str = "the default embedded store"
    layout: Layout = "single"
    # The folder of a file store, or a Unix socket.
    path: str = ""
    hosts: tuple[tuple[str, int], ...] = ()
    service: str = ""
    tls: bool = False
    options: Mapping[str, str | int | bool] = field(default_factory=dict, repr=False)


def parse_store_url(text: str) -> StoreURL:
    text = text.strip()
    if not text:
        return StoreURL()
    scheme, separator, rest = text.partition("://")
    scheme = scheme.lower()
    if not separator or not scheme.replace("+", "").isalnum():
        raise ValueError("not a URL; write one like 'redis://host:6379' or 'file:///var/lib/app'")
    if scheme == "memory":
        if rest.strip("/"):
            raise ValueError("'memory://' takes no host, path or options")
        return StoreURL("memory", "memory://")
    if scheme == "file":
        folder = unquote(rest.removeprefix("localhost"))
        if not folder.startswith("/") or "?" in rest or "\0" in folder:
            raise ValueError("write an absolute folder, with three slashes: 'file:///var/lib/app'")
        return StoreURL("file", f"file://{folder}", path=folder)
    server, _, layout = scheme.partition("+")
    if scheme != "unix" and (server not in _SERVERS or layout not in _LAYOUTS):
        raise ValueError(f"unknown scheme {scheme!r}; {suggest(scheme, _SCHEMES)}")
    kind, tls = _SERVERS.get(server, ("redis", False))
    return _parse_server_url(scheme, rest, kind, _LAYOUTS[layout], tls)


def _parse_server_url(scheme: str, rest: str, kind: Kind, layout: Layout, tls: bool) -> StoreURL:
    authority_end = min((rest.index(mark) for mark in "/?#" if mark in rest), default=len(rest))
    credentials, _, host_list = rest[:authority_end].rpartition("@")
    path, _, query = rest[authority_end:].partition("?")
    if not as_plain_spaces(rest).isprintable():
        raise ValueError("the URL holds a character that cannot be seen; remove or encode it")
    # A slash in a password would push the rest of it into the path, which is logged.
    cuts_password = "@" in path or ("@" in query and ":" in host_list and not credentials and path)
    if "#" in rest or (cuts_password and (host_list or scheme != "unix")):
        raise ValueError(f"the URL is malformed; {_ENCODE}")

    options: dict[str, str] = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    username, _, password = map(unquote, credentials.partition(":"))
    options |= {
        key: value for key, value in (("username", username), ("password", password)) if value
    }
    if scheme == "unix":
        if host_list or not path or "%00" in path:
            raise ValueError("write the socket's absolute path: 'unix:///run/redis.sock'")
        if _boolean("ssl", options.pop("ssl", "false")):
            raise ValueError("a Unix socket has no TLS; remove 'ssl' from the URL")
        checked = _checked_options(options, layout, tls=False)
        return StoreURL(kind, f"unix://{path}", path=unquote(path), options=checked)

    hosts = tuple(_parse_host(host, layout) for host in host_list.split(","))
    segments = [unquote(segment) for segment in path.split("/") if segment]
    service = ""
    if layout == "sentinel":
        if not segments:
            raise ValueError("name the monitored service: 'redis+sentinel://host:26379/mymaster'")
        service = segments.pop(0)
    elif layout == "single" and len(hosts) > 1:
        raise ValueError("several hosts need 'redis+cluster://' or 'redis+sentinel://'")
    if segments:
        options["db"] = "/".join(segments)
    tls = _boolean("ssl", options.pop("ssl", "false")) or tls
    checked = _checked_options(options, layout, tls)
    shown = f"{scheme}://{host_list}{path}"
    return StoreURL(kind, shown, layout, "", hosts, service, tls, checked)


def _parse_host(text: str, layout: Layout) -> tuple[str, int]:
    try:
        parts = urlsplit("//" + text.strip())
        host = parts.hostname
        if host and host.encode("idna") and " " not in as_plain_spaces(host) and parts.port != 0:
            return host, parts.port or (26379 if layout == "sentinel" else 6379)
    except ValueError:
        pass
    raise ValueError(f"the host or port is malformed; write 'host:6379', and {_ENCODE}")


def _checked_options(
    given: dict[str, str], layout: Layout, tls: bool
) -> dict[str, str | int | bool]:
    known = _OPTIONS | (_SENTINEL_OPTIONS if layout == "sentinel" else set())
    options: dict[str, str | int | bool] = dict(given)
    for key, value in given.items():
        if "timeout" in key:
            raise ValueError("time-outs do not go in the URL; set 'store_timeout' in the policy")
        if key not in known:
            raise ValueError(f"an option in the URL is unknown; {suggest(key, known)}")
        if key in _TLS_OPTIONS and not tls:
            raise ValueError(f"{key} needs TLS; use 'rediss://' or 'hotkvs://', or add 'ssl=true'")
        if key in _TLS_FILES and not _exists(value):
            raise ValueError(f"{key} names {value!r}, which does not exist")
    if "db" in given:
        if not given["db"].isdecimal() or len(given["db"]) > 9:
            raise ValueError(f"the database must be a number, as in 'redis://host/0'; {_ENCODE}")
        options["db"] = int(given["db"])
        if options["db"] and layout == "cluster":
            raise ValueError("a cluster has only database 0; remove the number")
    if "ssl_check_hostname" in given:
        options["ssl_check_hostname"] = _boolean("ssl_check_hostname", given["ssl_check_hostname"])
    if "ssl_cert_reqs" in given:
        options["ssl_cert_reqs"] = given["ssl_cert_reqs"].lower().removeprefix("cert_")
        if options["ssl_cert_reqs"] not in ("none", "optional", "required"):
            raise ValueError("ssl_cert_reqs must be 'required', 'optional' or 'none'")
    return options


def _exists(name: str) -> bool:
    try:
        return Path(name).exists()
    except OSError:  # too long a name, or in a folder that we may not read
        return False


def _boolean(key: str, text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{key} must be 'true' or 'false'")
    return _BOOLEANS[text.lower()]
