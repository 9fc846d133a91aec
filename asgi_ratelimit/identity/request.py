"""One read-only view of a request, whether it came by ASGI or by WSGI.

Only what is asked for is parsed. The underscored members are for the rest of this package.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar

from starlette.datastructures import Headers, QueryParams
from starlette.requests import cookie_parser

from ..core.caller import LONGEST_API_KEY
from ..policy.model import IdentityRules
from ..policy.paths import WEBSOCKET
from ..runtime.log import Log
from .client_address import ClientAddress, find_client

# A longer query string or Cookie header reads as empty.
_LONGEST_PARSED = 64 * 1024
_USER_ID_ATTRIBUTES = ("pk", "identity", "id", "username", "display_name")


class Request(ABC):
    """What hooks are given."""

    __slots__ = ("_client", "_header", "_known_key", "_log", "_method", "_path", "_raw", "_rules")

    # Whether a plain `lookup` belongs on the request's own thread, and not on one of ours.
    _hosts_lookup: ClassVar[bool] = False

    # The first line of a header, which is the one that frameworks read.
    _header: Callable[[bytes], bytes | None]
    _raw: MutableMapping[str, Any]
    _method: str
    _path: str
    _rules: IdentityRules
    _log: Log
    _client: ClientAddress | None
    # The digest of the API key, once a customer, `lookup` or a gateway has vouched for it.
    _known_key: bytes | None

    @property
    def raw(self) -> MutableMapping[str, Any]:
        """The ASGI scope or the WSGI environ."""
        return self._raw

    @property
    def method(self) -> str:
        """In capitals; `WS` for a WebSocket handshake."""
        return self._method

    @property
    def path(self) -> str:
        """Decoded, and without `root_path` or `SCRIPT_NAME`."""
        return self._path

    @property
    def headers(self) -> Mapping[str, str]:
        """Names are case-insensitive."""
        return Headers(raw=self._header_lines())

    @property
    def query(self) -> Mapping[str, str]:
        return self._query()

    @property
    def cookies(self) -> Mapping[str, str]:
        text = (self._joined_header(b"cookie", b"; ") or b"").decode("latin-1")
        return MappingProxyType(cookie_parser(text) if len(text) <= _LONGEST_PARSED else {})

    @property
    def ip(self) -> str | None:
        """The client's address, seen through trusted proxies. None if the server gives none."""
        return self._client_address().text

    @property
    def api_key(self) -> str | None:
        """The key that the request presents, whether or not anyone knows it."""
        key = self._presented_key()
        try:
            return key.decode() if key else None
        except UnicodeDecodeError as error:
            return error.object.decode("latin-1")

    @property
    def user(self) -> str | None:
        """The id of the user whom the app's authentication middleware has accepted."""
        return None

    def __repr__(self) -> str:
        return f"<Request {self._method!a} {self._path!a:.200}>"

    def _call_hook(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """Call the app's code where its framework would. The result may need awaiting."""
        return hook(*arguments)

    def _client_address(self) -> ClientAddress:
        if self._client is None:
            self._client = find_client(self._peer(), self._joined_header, self._rules, self._log)
        return self._client

    def _presented_key(self) -> bytes | None:
        for kind, name in self._rules.key_sources:
            if kind == "header":
                key = self._header(name)
            elif kind == "bearer":
                key = self._header(name)
                key = key[7:] if key and key[:7].lower() == b"bearer " else None
            else:
                values = self._query() if kind == "query" else self.cookies
                key = values.get(name.decode(), "").encode("utf-8", "replace")
            if key and len(key) <= LONGEST_API_KEY and (key := key.strip()):
                return key
        return None

    def _query(self) -> QueryParams:
        text = self._query_string()
        return QueryParams(text if len(text) <= _LONGEST_PARSED else "")

    @abstractmethod
    def _joined_header(self, name: bytes, separator: bytes = b",") -> bytes | None: ...

    @abstractmethod
    def _header_lines(self) -> list[tuple[bytes, bytes]]: ...

    @abstractmethod
    def _query_string(self) -> str: ...

    @abstractmethod
    def _peer(self) -> str | None: ...


class ASGIRequest(Request):
    __slots__ = ("_first_lines",)

    def __init__(self, scope: MutableMapping[str, Any], rules: IdentityRules, log: Log) -> None:
        self._raw = scope
        self._rules = rules
        self._log = log
        self._client = self._known_key = None
        self._method = scope.get("method", WEBSOCKET).upper()
        path = scope["path"]
        # Some servers include root_path in the path, and some do not.
        if (root := scope.get("root_path")) and (path + "/").startswith(root + "/"):
            path = path[len(root) :]
        self._path = path
        lines = scope.get("headers", ())
        if type(lines) is not list:  # any iterable is allowed, even one that can be read only once
            lines = scope["headers"] = list(lines)
        self._first_lines: dict[bytes, bytes] = dict(reversed(lines))
        self._header = self._first_lines.get

    @property
    def user(self) -> str | None:
        return user_id(self._raw.get("user"))

    def _joined_header(self, name: bytes, separator: bytes = b",") -> bytes | None:
        lines = self._raw["headers"]
        if name not in self._first_lines or len(lines) == len(self._first_lines):
            return self._first_lines.get(name)
        return separator.join([value for key, value in lines if key == name])

    def _header_lines(self) -> list[tuple[bytes, bytes]]:
        return [(name, value) for name, value in self._raw["headers"]]

    def _query_string(self) -> str:
        return bytes(self._raw.get("query_string", b"")).decode("latin-1")

    def _peer(self) -> str | None:
        client = self._raw.get("client")
        return client[0] if client else None


class WSGIRequest(Request):
    __slots__ = ("_environ",)

    def __init__(self, environ: MutableMapping[str, Any], rules: IdentityRules, log: Log) -> None:
        self._raw = self._environ = environ
        self._rules = rules
        self._log = log
        self._client = self._known_key = None
        self._method = environ.get("REQUEST_METHOD", "GET").upper()
        path = environ.get("PATH_INFO") or "/"
        self._path = path if path.isascii() else _bytes_of(path).decode("utf-8", "replace")

    @property
    def user(self) -> str | None:
        return user_id(self._environ.get("REMOTE_USER"))

    def _header(self, name: bytes) -> bytes | None:
        value = self._environ.get(_environ_key(name))
        return None if value is None else _bytes_of(value)

    def _joined_header(self, name: bytes, separator: bytes = b",") -> bytes | None:
        return self._header(name)  # the server has joined them

    def _header_lines(self) -> list[tuple[bytes, bytes]]:
        return [
            (_bytes_of(key.removeprefix("HTTP_").replace("_", "-").lower()), _bytes_of(str(value)))
            for key, value in self._environ.items()
            if key.startswith("HTTP_") or (key in ("CONTENT_TYPE", "CONTENT_LENGTH") and value)
        ]

    def _query_string(self) -> str:
        return str(self._environ.get("QUERY_STRING", ""))

    def _peer(self) -> str | None:
        return self._environ.get("REMOTE_ADDR")


def user_id(user: Any) -> str | None:
    """The id of a Starlette, Django or Litestar user, unless it is the anonymous one."""
    if user is None or isinstance(user, str):
        return user or None
    # These are other libraries' properties: some are lazy, and some only raise.
    with suppress(Exception):
        if not getattr(user, "is_authenticated", True):
            return None
        for name in _USER_ID_ATTRIBUTES:
            with suppress(Exception):
                value = user[name] if isinstance(user, Mapping) else getattr(user, name)
                if value not in (None, ""):
                    return str(value)
    return None


@lru_cache(maxsize=256)
def _environ_key(name: bytes) -> str:
    key = name.decode().upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


def _bytes_of(text: str) -> bytes:
    """WSGI text is bytes read as Latin-1, but test clients pass any text."""
    try:
        return text.encode("latin-1")
    except UnicodeEncodeError:
        return text.encode("utf-8", "replace")
