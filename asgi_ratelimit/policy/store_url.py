"""Store URLs. No message here repeats a URL, since it may hold a password."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from ..core.errors import suggest
from .database_url import postgres_address, sqlite_path, with_located_files
from .store_options import ENCODING_ADVICE, ConnectionOptions, located, read_options

Kind = Literal["default", "memory", "file", "redis", "hotkv", "sqlite", "postgres"]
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
_SOCKET_SCHEMES = {"unix", "redis+unix", "redis+socket", "valkey+unix", "hotkv+unix"}
_SCHEMES = {"memory", "file", "sqlite", "postgresql", "postgres"}
_SCHEMES |= {"redis+cluster", "hotkv+cluster", "redis+sentinel"}
_SCHEMES |= {*_SERVERS, *_SOCKET_SCHEMES}


@dataclass(frozen=True)
class StoreURL:
    kind: Kind = "default"
    # The URL without credentials or options, for logs.
    shown: str = "the default embedded store"
    layout: Layout = "single"
    # The folder of a file store, a SQLite file, or a Unix socket.
    path: str = ""
    hosts: tuple[tuple[str, int], ...] = ()
    service: str = ""
    options: ConnectionOptions = field(default_factory=ConnectionOptions, repr=False)
    # For PostgreSQL: the whole URL, which libpq reads.
    conninfo: str = field(default="", repr=False)


def parse_store_url(text: str, folder: Path | None = None) -> StoreURL:
    """`folder` is that of the policy file, if the URL is from one."""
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
        path = unquote(rest.removeprefix("localhost"))
        if not path.startswith("/") or "?" in rest or "\0" in path:
            raise ValueError("write an absolute folder, with three slashes: 'file:///var/lib/app'")
        return StoreURL("file", f"file://{path}", path=path)
    server, _, layout = scheme.partition("+")
    # SQLAlchemy names its driver after a plus. That is ignored, so that an app can reuse its URL.
    if server == "sqlite":
        path = located(sqlite_path(rest), folder)
        return StoreURL("sqlite", f"sqlite:///{path}", path=path)
    if server in ("postgresql", "postgres"):
        conninfo = f"postgresql://{rest}"
        shown = f"{server}://{postgres_address(conninfo)}"
        return StoreURL("postgres", shown, conninfo=with_located_files(conninfo, folder))
    if scheme not in _SOCKET_SCHEMES and (server not in _SERVERS or layout not in _LAYOUTS):
        raise ValueError(f"unknown scheme {scheme!r}; {suggest(scheme, _SCHEMES)}")
    kind, tls = _SERVERS.get(server, ("redis", False))
    return _parse_server_url(scheme, rest, kind, _LAYOUTS.get(layout, "single"), tls, folder)


def _parse_server_url(
    scheme: str, rest: str, kind: Kind, layout: Layout, tls: bool, folder: Path | None
) -> StoreURL:
    authority_end = min((rest.index(mark) for mark in "/?#" if mark in rest), default=len(rest))
    credentials, _, host_list = rest[:authority_end].rpartition("@")
    path, _, query = rest[authority_end:].partition("?")
    if not rest.replace("\xa0", " ").isprintable():
        raise ValueError("the URL holds a character that cannot be seen; remove or encode it")
    # A slash in a password would push the rest of it into the path, which is logged.
    cuts_password = "@" in path or ("@" in query and ":" in host_list and not credentials and path)
    if "#" in rest or (cuts_password and (host_list or scheme not in _SOCKET_SCHEMES)):
        raise ValueError(f"the URL is malformed; {ENCODING_ADVICE}")

    options: dict[str, str] = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    username, _, password = map(unquote, credentials.partition(":"))
    options |= {
        key: value for key, value in (("username", username), ("password", password)) if value
    }
    if scheme in _SOCKET_SCHEMES:
        if host_list or not path or "%00" in path:
            raise ValueError("write the socket's absolute path: 'unix:///run/redis.sock'")
        checked = read_options(options, folder, tls=False, sentinel=False)
        if checked.tls:
            raise ValueError("a Unix socket has no TLS; remove its options from the URL")
        return StoreURL(kind, f"{scheme}://{path}", path=unquote(path), options=checked)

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
    checked = read_options(options, folder, tls=tls, sentinel=layout == "sentinel")
    if checked.db and layout == "cluster":
        raise ValueError("a cluster has only database 0; remove the number")
    shown = f"{scheme}://{host_list}{path}"
    return StoreURL(kind, shown, layout, "", hosts, service, checked)


def _parse_host(text: str, layout: Layout) -> tuple[str, int]:
    try:
        parts = urlsplit("//" + text.strip())
        host = parts.hostname
        if (
            host
            and host.encode("idna")
            and " " not in host.replace("\xa0", " ")
            and parts.port != 0
        ):
            return host, parts.port or (26379 if layout == "sentinel" else 6379)
    except ValueError:
        pass
    raise ValueError(f"the host or port is malformed; write 'host:6379', and {ENCODING_ADVICE}")
