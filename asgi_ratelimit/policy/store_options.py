"""The options in a server's URL. redis-py says which names exist, and reads their values."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ..core.errors import suggest

ENCODING_ADVICE = "percent-encode any of / ? # @ , in a password"

_CONNECT_SECONDS = 5.0
_LONGEST_CONNECT_SECONDS = 3600
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
# As in HotKV's own client, naming one of these files turns TLS on.
_HOTKV_FILES = {
    "tls_ca_file": "ssl_ca_certs",
    "tls_certfile": "ssl_certfile",
    "tls_keyfile": "ssl_keyfile",
}
# Other clients' names for redis-py's options: HotKV's, and Celery's `virtual_host`.
_ALIASES = {**_HOTKV_FILES, "connect_timeout": "socket_connect_timeout", "virtual_host": "db"}
_TLS_FILES = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"}
_HOTKV_TLS = {"tls_server_hostname", "tls_insecure_skip_verify"}
_TEXTS = {"username", "password", "client_name"}
_SENTINEL_LOGIN = {"sentinel_username", "sentinel_password"}
_STEP_TIMEOUTS = {"socket_timeout", "command_timeout", "timeout"}
# Ignoring one of these would mean talking to another server, or as another user, than was meant.
_NOT_IGNORABLE = {
    "self",
    "kwargs",
    "host",
    "port",
    "url",
    "unix_socket_path",
    "credential_provider",
}


@dataclass(frozen=True)
class ConnectionOptions:
    username: str = ""
    password: str = field(default="", repr=False)
    sentinel_username: str = ""
    sentinel_password: str = field(default="", repr=False)
    db: int = 0
    client_name: str = ""
    connect_timeout: float = _CONNECT_SECONDS
    keep_alive: bool = True
    # Arguments for redis-py's SSLConnection. Empty without TLS.
    tls: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # The name to expect in every certificate, in place of the host's.
    tls_name: str = ""
    # Options of redis-py's that mean nothing here, such as the size of its pool.
    ignored: tuple[str, ...] = ()


def located(path: str, folder: Path | None) -> str:
    """The absolute path. A relative one starts at `folder`, or else at the working folder."""
    in_working_folder = Path(path)
    if folder is None or in_working_folder.is_absolute():
        return str(in_working_folder.absolute())
    meant = folder / path
    if _exists(path) and not (_exists(str(meant)) and meant.samefile(path)):
        raise ValueError(
            f"a relative path starts at the policy file's folder, so this one means {meant}, but "
            f"the working folder has {in_working_folder.absolute()}; move or remove one of them, "
            "or write the absolute path of the one that you mean"
        )
    return str(meant)


def read_options(
    given: Mapping[str, str], folder: Path | None, *, tls: bool, sentinel: bool
) -> ConnectionOptions:
    """`tls` is whether the scheme asks for it. No error repeats a value that may be a password."""
    # Not at the top: only a policy that names a server should pay for this import.
    import redis.asyncio
    from redis.connection import URL_QUERY_ARGUMENT_PARSERS

    tls_names = _TLS_FILES | _HOTKV_TLS | {"ssl_password"}
    tls_names |= {name for name in _arguments(redis.asyncio.SSLConnection) if "ssl_" in name}
    honoured = {"db", "ssl", "socket_keepalive", "socket_connect_timeout", *_TEXTS, *tls_names}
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
            raise ValueError(f"an option in the URL is unknown; {advice}")
        if name.startswith("ssl_") and name not in tls_names:
            raise ValueError(f"{name} is not supported, and is not safe to ignore; remove it")
        if name in tls_names and not tls:
            raise ValueError(f"{name} needs TLS; use 'rediss://' or 'hotkvs://', or add 'ssl=true'")
        if name in _TLS_FILES:
            text = located(text, folder)
            if not _exists(text):
                raise ValueError(f"{written} names {text!r}, which does not exist")
        texts[name] = text

    db = texts.get("db", "0")
    if not db.isdecimal() or len(db) > 9:
        raise ValueError(
            f"the database must be a number, as in 'redis://host/0'; {ENCODING_ADVICE}"
        )
    values = _read_by_redis_py({name: texts[name] for name in texts.keys() & honoured})
    connect_timeout = values.get("socket_connect_timeout", _CONNECT_SECONDS)
    if not 0 < connect_timeout <= _LONGEST_CONNECT_SECONDS:
        raise ValueError("the time-out for connecting must be above 0 and at most 3600 seconds")
    return ConnectionOptions(
        **{name: values[name] for name in values.keys() & {"db", *_TEXTS, *_SENTINEL_LOGIN}},
        connect_timeout=connect_timeout,
        keep_alive=_boolean(texts, "socket_keepalive", True),
        tls=_tls_arguments(texts, values) if tls else {},
        tls_name=texts.get("tls_server_hostname", ""),
        ignored=tuple(name for name in texts if name not in honoured),
    )


def _read_by_redis_py(texts: Mapping[str, str]) -> dict[str, Any]:
    """redis-py's own reading of the values. Its errors name the option and not the value."""
    from redis.connection import parse_url

    typed: dict[str, Any] = parse_url(f"redis://?{urlencode(texts)}")  # type: ignore[no-untyped-call]
    # Some versions decode a value twice, so text is taken as it was given.
    return {name: texts[name] if type(value) is str else value for name, value in typed.items()}


def _tls_arguments(texts: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in values.items() if name.startswith("ssl_")}
    default = "none" if _boolean(texts, "tls_insecure_skip_verify", False) else "required"
    required = texts.get("ssl_cert_reqs", default).lower().removeprefix("cert_")
    if required not in ("none", "optional", "required"):
        raise ValueError("ssl_cert_reqs must be 'required', 'optional' or 'none'")
    checks_name = _boolean(texts, "ssl_check_hostname", True) and required != "none"
    return arguments | {"ssl_cert_reqs": required, "ssl_check_hostname": checks_name}


def _arguments(*classes: Any) -> set[str]:
    return {name for each in classes for name in inspect.signature(each.__init__).parameters}


def _exists(name: str) -> bool:
    try:
        return Path(name).exists()
    except OSError:  # too long a name, or in a folder that we may not read
        return False


def _boolean(texts: Mapping[str, str], name: str, default: bool) -> bool:
    """Stricter than redis-py, which reads a misspelt "false" as true."""
    value = _BOOLEANS.get(texts.get(name, str(default)).lower())
    if value is None:
        raise ValueError(f"{name} must be 'true' or 'false'")
    return value
