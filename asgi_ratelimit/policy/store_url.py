"""Reading a store's URL: its kind, its hosts or files, and its options."""

import inspect
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, quote, unquote, unquote_plus, urlencode, urlsplit

from ..core.errors import install_hint, suggest
from .tables import FLAGS

StoreKind = Literal["default", "memory", "file", "redis", "hotkv", "sqlite", "postgres"]

# Each of these may have an "s" after it for TLS, and then "+cluster" or "+sentinel".
_SERVERS: dict[str, StoreKind] = {"redis": "redis", "valkey": "redis", "hotkv": "hotkv"}
_SOCKET_SCHEMES = {"unix", "redis+unix", "redis+socket", "valkey+unix", "hotkv+unix"}
_USUAL_SCHEMES = {"memory", "file", "sqlite", "postgresql", "postgres", "redis+sentinel"}
_USUAL_SCHEMES |= {"redis+cluster", "hotkv+cluster", *_SERVERS, *(x + "s" for x in _SERVERS)}
_ENCODING_ADVICE = "percent-encode any of / ? # @ , in a password"
_CONNECT_SECONDS = 5.0


@dataclass(slots=True, repr=False)
class ConnectionOptions:
    """For Redis, Valkey and HotKV. It has no `repr` of its own, which would show a password."""

    username: str = ""
    password: str = ""
    sentinel_username: str = ""
    sentinel_password: str = ""
    db: int = 0
    client_name: str = ""
    connect_timeout: float = _CONNECT_SECONDS
    keep_alive: bool = True
    # Arguments for redis-py's SSLConnection. Empty without TLS.
    tls: Mapping[str, Any] = field(default_factory=dict)
    # The name to expect in every certificate, in place of the host's.
    tls_name: str = ""
    # Options of redis-py's that mean nothing here, such as the size of its pool.
    ignored: tuple[str, ...] = ()


@dataclass(slots=True, repr=False)
class StoreURL:
    """It has no `repr` of its own, which would show a password."""

    kind: StoreKind = "default"
    # The URL without credentials or options, for logs.
    shown: str = "the default embedded store"
    # "single", "cluster" or "sentinel"
    layout: str = "single"
    # The folder of a file store, a SQLite file, or a Unix socket.
    path: str = ""
    hosts: tuple[tuple[str, int], ...] = ()
    service: str = ""
    options: ConnectionOptions = field(default_factory=ConnectionOptions)
    # For PostgreSQL: the URL as libpq reads it, and the table's schema if the URL names one.
    conninfo: str = ""
    schema: str = ""


def parse_store_url(text: str, folder: Path | None = None) -> StoreURL:
    """`folder` is that of the policy file, if the URL is from one."""
    if not text.strip():
        return StoreURL()
    scheme, separator, rest = text.strip().partition("://")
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
    if not _is_printable(rest):
        raise ValueError("the URL holds a character that cannot be seen; remove or encode it")
    # SQLAlchemy names its driver after a plus. That is ignored, so that an app can reuse its URL.
    server, _, driver = scheme.partition("+")
    if server == "sqlite":
        path = _located(_sqlite_path(rest), folder)
        return StoreURL("sqlite", f"sqlite:///{path}", path=path)
    if server in ("postgresql", "postgres"):
        return _postgres_url(server, rest, folder, names_driver=bool(driver))
    return _redis_url(scheme, rest, folder)


def _is_printable(text: str) -> bool:
    return text.replace("\xa0", " ").isprintable()


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - pathlib raises for a long name or a closed folder


def _located(path: str, folder: Path | None) -> str:
    """The absolute path. A relative one starts at `folder`, or else at the working folder."""
    in_working_folder = Path(path).absolute()
    meant = in_working_folder if folder is None else folder / path
    if _exists(path) and not (_exists(meant) and meant.samefile(path)):
        raise ValueError(
            f"a relative path starts at the policy file's folder, so this one means {meant}, but "
            f"the working folder has {in_working_folder}; move or remove one of them, "
            "or write the absolute path of the one that you mean"
        )
    return str(meant)


def _the_option(name: str, given: Mapping[str, str]) -> str:
    """Its name, unless that may be part of a password in which a ? or an & was not encoded."""
    earlier = list(given)[: list(given).index(name)]
    if not given[name] or "@" in name + "".join(given.values()) or "password" in "".join(earlier):
        return "an option in the URL"
    return f"the URL's option {name!r:.60}"


def _sqlite_path(rest: str) -> str:
    """The file's path. `rest` is what follows `sqlite://`."""
    path = unquote(rest[1:])
    if not rest or path in ("", ":memory:"):
        raise ValueError("name a file, as in 'sqlite:///limits.db', or else use 'memory://'")
    if "?" in rest:
        raise ValueError("'sqlite://' takes no options; for a wait, set 'store_timeout'")
    if not rest.startswith("/") or path.endswith("/") or not _is_printable(path):
        raise ValueError(
            "write three slashes before a relative file and four before an absolute one: "
            "'sqlite:///limits.db' or 'sqlite:////var/lib/app/limits.db'"
        )
    if path.startswith("~"):
        raise ValueError("'~' is not expanded; write 'sqlite:///${HOME}/limits.db'")
    return path


# Redis, Valkey and HotKV.

# As in HotKV's own client, naming one of these files turns TLS on.
_HOTKV_FILES = {
    "tls_ca_file": "ssl_ca_certs",
    "tls_certfile": "ssl_certfile",
    "tls_keyfile": "ssl_keyfile",
}
# Other clients' names for redis-py's options: HotKV's, and Celery's `virtual_host`.
_ALIASES = {**_HOTKV_FILES, "connect_timeout": "socket_connect_timeout", "virtual_host": "db"}
_TLS_FILES = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"}
_TLS_OPTIONS = {*_TLS_FILES, "ssl_password", "tls_server_hostname", "tls_insecure_skip_verify"}
_KEPT = {"db", "username", "password", "client_name"}
_SENTINEL_LOGIN = {"sentinel_username", "sentinel_password"}
_STEP_TIMEOUTS = {"socket_timeout", "command_timeout", "timeout"}
# Ignoring one of these would mean talking to another server, or as another user, than was meant.
_NOT_IGNORABLE = {"host", "port", "url", "unix_socket_path", "credential_provider"}


def _redis_url(scheme: str, rest: str, folder: Path | None) -> StoreURL:
    server, _, layout = scheme.partition("+")
    is_socket, tls = scheme in _SOCKET_SCHEMES, server.endswith("s") and server[:-1] in _SERVERS
    server = server[:-1] if tls else server
    if not is_socket and (server not in _SERVERS or layout not in ("", "cluster", "sentinel")):
        fix = suggest(scheme, _USUAL_SCHEMES | _SOCKET_SCHEMES)
        raise ValueError(f"unknown scheme {scheme!r}; {fix}")
    kind = _SERVERS.get(server, "redis")
    authority_end = min((rest.index(mark) for mark in "/?#" if mark in rest), default=len(rest))
    credentials, _, host_list = rest[:authority_end].rpartition("@")
    path, _, query = rest[authority_end:].partition("?")
    # A slash in a password would push the rest of it into the path, which is logged.
    cuts_password = "@" in path or ("@" in query and ":" in host_list and not credentials and path)
    if "#" in rest or (cuts_password and (host_list or not is_socket)):
        raise ValueError(f"the URL is malformed; {_ENCODING_ADVICE}")

    given = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    username, _, password = map(unquote, credentials.partition(":"))
    given |= {name: x for name, x in (("username", username), ("password", password)) if x}
    shown = f"{scheme}://{host_list}{path}"
    if is_socket:
        if host_list or not path or "%00" in path:
            raise ValueError("write the socket's absolute path: 'unix:///run/redis.sock'")
        options = _read_options(given, folder, tls=False, sentinel=False)
        if options.tls:
            raise ValueError("a Unix socket has no TLS; remove its options from the URL")
        return StoreURL(kind, shown, path=unquote(path), options=options)

    sentinel = layout == "sentinel"
    hosts = tuple(_parse_host(x, 26379 if sentinel else 6379) for x in host_list.split(","))
    segments = [unquote(segment) for segment in path.split("/") if segment]
    if sentinel and not segments:
        raise ValueError("name the monitored service: 'redis+sentinel://host:26379/mymaster'")
    if not layout and len(hosts) > 1:
        raise ValueError("several hosts need 'redis+cluster://' or 'redis+sentinel://'")
    service = segments.pop(0) if sentinel else ""
    if in_path := "/".join(segments):
        if any(given.get(option, in_path) != in_path for option in ("db", "virtual_host")):
            raise ValueError("the path and an option name different databases; keep one")
        given["db"] = in_path
    options = _read_options(given, folder, tls=tls, sentinel=sentinel)
    return StoreURL(kind, shown, layout or "single", "", hosts, service, options)


def _parse_host(text: str, usual_port: int) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit("//" + text.strip())
        host = parts.hostname or ""
        if host.encode("idna") and " " not in host.replace("\xa0", " ") and parts.port != 0:
            return host, parts.port or usual_port
    raise ValueError(f"the host or port is malformed; write 'host:6379', and {_ENCODING_ADVICE}")


def _read_options(
    given: Mapping[str, str], folder: Path | None, *, tls: bool, sentinel: bool
) -> ConnectionOptions:
    """`tls` is whether the scheme asks for it. No error repeats a value that may be a password."""
    # Not at the top: only a policy that names a server should pay for this import.
    import redis.asyncio
    from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url

    tls_names = _TLS_OPTIONS | {x for x in _arguments(redis.asyncio.SSLConnection) if "ssl_" in x}
    honoured = {"ssl", "socket_keepalive", "socket_connect_timeout", *_KEPT, *tls_names}
    honoured |= _SENTINEL_LOGIN if sentinel else set()
    of_redis_py = _arguments(redis.Redis, redis.RedisCluster) | URL_QUERY_ARGUMENT_PARSERS.keys()
    known = (honoured | of_redis_py | _ALIASES.keys()) - _NOT_IGNORABLE

    tls = _boolean(given, "ssl", False) or tls or not _HOTKV_FILES.keys().isdisjoint(given)
    texts = {}
    for written, text in given.items():
        name = _ALIASES.get(written, written)
        if name in _STEP_TIMEOUTS:
            raise ValueError(f"{name} does not go in the URL; set 'store_timeout' in the policy")
        if written not in known:
            advice = suggest(written, known - _STEP_TIMEOUTS)
            raise ValueError(f"{_the_option(written, given)} is unknown; {advice}")
        if name.startswith("ssl_") and name not in tls_names:
            raise ValueError(f"{name} is not supported, and is not safe to ignore; remove it")
        if name in tls_names and not tls:
            raise ValueError(f"{name} needs TLS; use 'rediss://' or 'hotkvs://', or add 'ssl=true'")
        if name in _TLS_FILES:
            text = _located(text, folder)
            if not _exists(text):
                raise ValueError(f"{written} names {text!r}, which does not exist")
        texts[name] = text

    db = texts.get("db", "0")
    if not db.isdecimal() or len(db) > 9:
        raise ValueError(
            f"the database must be a number, as in 'redis://host/0'; {_ENCODING_ADVICE}"
        )
    # redis-py's errors name the option and not the value. Some of its versions decode a value
    # twice, so text is taken as it was given.
    query = urlencode({name: texts[name] for name in texts.keys() & honoured})
    typed = parse_url(f"redis://?{query}")  # type: ignore[no-untyped-call]
    values: dict[str, Any] = {x: texts[x] if type(y) is str else y for x, y in typed.items()}
    connect_timeout = values.get("socket_connect_timeout", _CONNECT_SECONDS)
    if not 0 < connect_timeout <= 3600:
        raise ValueError("the time-out for connecting must be above 0 and at most 3600 seconds")
    return ConnectionOptions(
        **{name: values[name] for name in values.keys() & (_KEPT | _SENTINEL_LOGIN)},
        connect_timeout=connect_timeout,
        keep_alive=_boolean(texts, "socket_keepalive", True),
        tls=_tls_arguments(texts, values) if tls else {},
        tls_name=texts.get("tls_server_hostname", ""),
        ignored=tuple(name for name in texts if name not in honoured),
    )


def _tls_arguments(texts: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in values.items() if name.startswith("ssl_")}
    default = "none" if _boolean(texts, "tls_insecure_skip_verify", False) else "required"
    required = texts.get("ssl_cert_reqs", default).lower().removeprefix("cert_")
    if required not in ("none", "optional", "required"):
        raise ValueError("ssl_cert_reqs must be 'required', 'optional' or 'none'")
    checks_name = _boolean(texts, "ssl_check_hostname", True) and required != "none"
    return arguments | {"ssl_cert_reqs": required, "ssl_check_hostname": checks_name}


def _arguments(*classes: Any) -> set[str]:
    names = {name for each in classes for name in inspect.signature(each.__init__).parameters}
    return names - {"self", "kwargs"}


def _boolean(texts: Mapping[str, str], name: str, default: bool) -> bool:
    """Stricter than redis-py, which reads a misspelt "false" as true."""
    if (value := FLAGS.get(texts.get(name, str(default)).lower())) is None:
        raise ValueError(f"{name} must be 'true' or 'false'")
    return value


# PostgreSQL.

_LIBPQ_FILES = {"sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir", "passfile"}
# Prisma's and asyncpg's options, which libpq would refuse. All but `schema` tune their own pools.
_OF_OTHER_DRIVERS = {
    "schema",
    "pgbouncer",
    "connection_limit",
    "pool_timeout",
    "socket_timeout",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "statement_cache_size",
    "prepared_statement_cache_size",
}
# Their options for TLS, which are not safe to ignore.
_LIBPQ_SPELLINGS = {
    "ssl": "'sslmode', as in '?sslmode=require'",
    "sslaccept": "'sslmode=verify-full', with 'sslrootcert'",
    "sslidentity": "'sslcert' and 'sslkey', which name PEM files",
}
# Not the plus in a value, such as `-ctimezone=UTC+3`.
_PLUS_BETWEEN_OPTIONS = r"(?<=-c)\+|(?<=%5C)\+|\+(?=\+*-)"
_HOST_AND_PORT = r"([^:/,]*|\[[^]]*\]):([^:]*)"


def _postgres_url(scheme: str, rest: str, folder: Path | None, *, names_driver: bool) -> StoreURL:
    try:
        import psycopg  # not at the top: only a policy that names it should pay for this import
    except ImportError:
        raise ValueError(f"PostgreSQL needs psycopg; {install_hint('postgres')}") from None

    malformed = ValueError(f"the URL is malformed; {_ENCODING_ADVICE}, and any %")
    # As for libpq, the credentials end at the first @, unless a slash comes before it.
    address, mark, query = re.sub(r"^[^@/]*@", "", rest).partition("?")
    # Either way, part of a password would be taken for the host or the database, and be logged.
    if "@" in address or re.match(r"[^@/]*[?&]password=[^@/]*@", rest):
        raise malformed
    if "=" in address:
        raise ValueError("options go after a question mark: 'postgresql://host/db?sslmode=require'")
    # Values stay encoded, so that a URL in libpq's own spelling is passed on as it is.
    pairs = [(unquote(x), y) for x, _, y in (z.partition("=") for z in query.split("&") if z)]
    given = dict(pairs)
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    kept = []
    for name, value in _with_hosts_joined(pairs):
        if name in _OF_OTHER_DRIVERS or (name, value) == ("sslaccept", "accept_invalid_certs"):
            continue
        if name in _LIBPQ_SPELLINGS and (name, value) != ("ssl", "true"):  # which libpq reads
            raise ValueError(f"in place of {name!r}, write {_LIBPQ_SPELLINGS[name]}")
        if name not in known and name != "ssl":
            raise ValueError(
                f"{_the_option(name, given)} is unknown to libpq; {suggest(name, known)}"
            )
        if name == "target_session_attrs" and value in ("read-only", "standby"):
            raise ValueError(f"{name} asks for a server that takes no writes; remove it")
        if names_driver:  # SQLAlchemy writes a space as a plus
            value = value.replace("+", "%20")
        if name == "options":
            value = re.sub(_PLUS_BETWEEN_OPTIONS, "%20", value).replace("=", "%3D")
        path = unquote(value)
        is_keyword = path == "system" or (name == "sslkey" and ":" in path)  # OpenSSL's engine:key
        # libpq would look for a file in whatever the working folder is when it connects.
        if name in _LIBPQ_FILES and path and "@" not in value and not is_keyword:
            value = quote(_located(path, folder))
        kept.append(f"{name}={value}")
    conninfo = f"postgresql://{rest.removesuffix(mark + query)}{'?' * bool(kept)}{'&'.join(kept)}"
    try:
        options = psycopg.conninfo.conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError):
        raise malformed from None
    ports = str(options.get("port", "")).split(",")
    if not all(re.fullmatch("[0-9]{1,5}", x) and 0 < int(x) < 2**16 for x in ports if x):
        raise ValueError(f"the port is malformed; write 'host:5432', and {_ENCODING_ADVICE}")
    schema = unquote_plus(given.get("schema", ""))
    return StoreURL("postgres", f"{scheme}://{address}", conninfo=conninfo, schema=schema)


def _with_hosts_joined(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """SQLAlchemy repeats `host`, each with its port. libpq would read only the last."""
    hosts, ports = ([unquote(y) for x, y in pairs if x == name] for name in ("host", "port"))
    with_ports = [re.fullmatch(_HOST_AND_PORT, host) for host in hosts]
    if any(with_ports):
        if ports:
            raise ValueError("'port' cannot go with 'host=NAME:PORT'; give each host its own port")
        hosts = [x[1].strip("[]") if x else host for x, host in zip(with_ports, hosts, strict=True)]
        ports = [x[2] if x else "" for x in with_ports]
    elif len(hosts) < 2 and len(ports) < 2:
        return pairs
    joined = [(x, quote(",".join(y))) for x, y in (("host", hosts), ("port", ports)) if y]
    return [*(pair for pair in pairs if pair[0] not in ("host", "port")), *joined]
