"""One read-only view of a request, whether it came by ASGI or by WSGI.

Only what is asked for is parsed. Headers are kept as the bytes that the client sent, so an API
key is the same key under both protocols.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar, Final
from urllib.parse import parse_qsl
from uuid import UUID

from starlette.datastructures import Headers, QueryParams
from starlette.requests import cookie_parser

from ..core.caller import LONGEST_API_KEY
from ..core.errors import CannotDecide
from ..policy.model import IdentityRules
from ..policy.routes import WEBSOCKET
from ..runtime.log import Log
from .addresses import ClientAddress, find_client, may_be_proxy
from .body import keeping_wsgi_body

# The kinds of source in `identity.api_key` that read a header.
HEADER_SOURCES: Final = ("header", "bearer")
# A longer query string or Cookie header reads as empty.
_LONGEST_PARSED: Final = 64 * 1024
# Never `display_name`, which two people may share.
_USER_ID_ATTRIBUTES: Final = (
    "pk",
    "identity",
    "id",
    "username",
    "user_id",
    "uid",
    "uuid",
    "sub",
    "email",
    "login",
)
_NO_USER_ID: Final = (
    "a signed-in user of the class %s has no id, so their requests get 503; give it one of the "
    f"attributes {', '.join(_USER_ID_ATTRIBUTES)}, or pass identify= to Limiter"
)


class Request(ABC):
    """What hooks are given."""

    __slots__ = ("_method", "_path", "_raw")

    _raw: MutableMapping[str, Any]
    _method: str
    _path: str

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
    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """Names are case-insensitive."""

    @property
    @abstractmethod
    def query(self) -> Mapping[str, str]: ...

    @property
    @abstractmethod
    def cookies(self) -> Mapping[str, str]: ...

    @property
    @abstractmethod
    def ip(self) -> str | None:
        """The client's address, seen through trusted proxies. None if the server gives none."""

    @property
    @abstractmethod
    def api_key(self) -> str | None:
        """The key that the request presents, whether or not anyone knows it."""

    @property
    @abstractmethod
    def user(self) -> str | None:
        """The id of the user whom the app's authentication middleware has accepted."""

    def __repr__(self) -> str:
        return f"<Request {self._method!a} {self._path!a:.200}>"


class RequestView(Request):
    """A `Request`, with what the rest of this package needs from it."""

    __slots__ = ("_client", "_keys", "log", "rules")

    # Whether the framework gives plain hooks a thread, since they must not run on an event loop.
    has_thread_for_hooks: ClassVar[bool] = False

    rules: IdentityRules
    log: Log
    _client: ClientAddress | None
    _keys: Sequence[bytes] | None

    @property
    def query(self) -> QueryParams:
        return QueryParams(self._bounded_query_string())

    @property
    def cookies(self) -> Mapping[str, str]:
        return MappingProxyType(cookie_parser(self._bounded_cookie_line().decode("latin-1")))

    @property
    def ip(self) -> str | None:
        return self.client_address().text

    @property
    def api_key(self) -> str | None:
        key = self.presented_key()
        return key_text(key) if key else None

    def api_keys(self) -> list[str]:
        """Every key that the request presents."""
        return [key_text(key) for key in self.presented_keys()]

    def presented_key(self) -> bytes | None:
        return keys[0] if (keys := self.presented_keys()) else None

    def presented_keys(self) -> Sequence[bytes]:
        """In the order of `identity.api_key`, and each only once."""
        if self._keys is None:
            found: list[bytes] = []
            for kind, name in self.rules.key_sources:
                for value in self._first_and_last(kind, name):
                    if (key := key_in(kind, value)) and key not in found:
                        found.append(key)
            self._keys = found
        return self._keys

    def check_is_anonymous(self) -> None:
        """For a request with no `user`. Raises CannotDecide if somebody is signed in after all."""
        user = self._raw.get("user")
        if user is not None and _is_signed_in(user):
            self.log.sparingly(_NO_USER_ID, logging.ERROR, _NO_USER_ID, type(user).__name__)
            raise CannotDecide(_NO_USER_ID % type(user).__name__)

    def may_be_proxy(self) -> bool:
        """Whether the client's address may be that of a proxy, with many clients behind it."""
        return may_be_proxy(self.client_address(), self.joined_header, self.rules)

    def call_hook(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """Call the app's code where its framework would. The result may need awaiting."""
        return self.call_here(hook, *arguments)

    def call_here(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """Call the app's code on this thread, whatever the framework would do."""
        return hook(*arguments)

    def client_address(self) -> ClientAddress:
        if self._client is None:
            self._client = find_client(self.peer(), self.joined_header, self.rules, self.log)
        return self._client

    def take_address_of(self, other: "RequestView") -> None:
        self._client = other.client_address()

    def is_allow_listed(self) -> bool:
        number, allow = self.client_address().number, self.rules.allow
        return number is not None and allow is not None and allow.holds(number)

    @abstractmethod
    def header(self, name: bytes) -> bytes | None:
        """The first line of a header, which is the one that frameworks read."""

    @abstractmethod
    def joined_header(self, name: bytes, separator: bytes = b",") -> bytes | None:
        """All the lines of a header, as one."""

    def last_header(self, name: bytes) -> bytes | None:
        """The last line of a header, where there may be several."""
        return None

    def _first_and_last(self, kind: str, name: bytes) -> Sequence[bytes]:
        """Of a repeated value, one framework reads the first and another the last. The app may act
        for the owner of either, so neither may be hidden from the limiter."""
        if kind == "query":
            text, wanted = self._bounded_query_string(), name.decode("latin-1")
            pairs = parse_qsl(text, keep_blank_values=True, encoding="latin-1")
            values = [_bytes_of(value) for each, value in pairs if each == wanted]
            return values[-1:] + values[:1]
        if kind == "cookie":
            line = self._bounded_cookie_line()
            return _last_cookie(line, name), _last_cookie(b";".join(line.split(b";")[::-1]), name)
        first = self.header(name)
        return () if first is None else (first, self.last_header(name) or b"")

    def _bounded_cookie_line(self) -> bytes:
        line = self.joined_header(b"cookie", b"; ") or b""
        return line if len(line) <= _LONGEST_PARSED else b""

    def _bounded_query_string(self) -> str:
        text = self._query_string()
        return text if len(text) <= _LONGEST_PARSED else ""

    @abstractmethod
    def _query_string(self) -> str: ...

    @abstractmethod
    def peer(self) -> str | None:
        """Who connected, as the server gives it."""


class ASGIRequest(RequestView):
    __slots__ = ("_first_lines", "_last_lines")

    _last_lines: dict[bytes, bytes]

    def __init__(
        self, scope: MutableMapping[str, Any], rules: IdentityRules, log: Log, root_path: str = ""
    ) -> None:
        """`root_path` is what the app will use in place of the scope's."""
        self._raw = scope
        self.rules = rules
        self.log = log
        self._client = self._keys = None
        self._method = scope.get("method", WEBSOCKET).upper()
        path = scope["path"]
        # Some servers include root_path in the path, and some do not.
        if (root := root_path or scope.get("root_path")) and (path + "/").startswith(root + "/"):
            path = path[len(root) :]
        self._path = path
        lines = scope.get("headers", ())
        if type(lines) is not list:  # ASGI allows any iterable, even one that can be read only once
            lines = scope["headers"] = list(lines)
        # The two are one dict unless a header is repeated.
        self._first_lines = self._last_lines = dict(lines)
        if len(lines) != len(self._last_lines):
            self._first_lines = dict(reversed(lines))

    @property
    def headers(self) -> Mapping[str, str]:
        return Headers(raw=[(name, value) for name, value in self._raw["headers"]])

    @property
    def user(self) -> str | None:
        return user_id(self._raw.get("user"))

    def header(self, name: bytes) -> bytes | None:
        return self._first_lines.get(name)

    def joined_header(self, name: bytes, separator: bytes = b",") -> bytes | None:
        if name not in self._first_lines or self._first_lines is self._last_lines:
            return self._first_lines.get(name)
        return separator.join([value for key, value in self._raw["headers"] if key == name])

    def last_header(self, name: bytes) -> bytes | None:
        return None if self._last_lines is self._first_lines else self._last_lines.get(name)

    def _query_string(self) -> str:
        return _query_string_of(self._raw)

    def peer(self) -> str | None:
        host, *_ = self._raw.get("client") or (None,)
        return host


class WSGIRequest(RequestView):
    __slots__ = ("_environ",)

    def __init__(self, environ: MutableMapping[str, Any], rules: IdentityRules, log: Log) -> None:
        self._raw = self._environ = environ
        self.rules = rules
        self.log = log
        self._client = self._keys = None
        self._method = environ.get("REQUEST_METHOD", "GET").upper()
        self._path = _bytes_of(environ.get("PATH_INFO") or "/").decode("utf-8", "replace")

    @property
    def headers(self) -> Mapping[str, str]:
        lines = [
            (_bytes_of(key.removeprefix("HTTP_").replace("_", "-").lower()), _bytes_of(str(value)))
            for key, value in self._environ.items()
            if key.startswith("HTTP_") or (key in ("CONTENT_TYPE", "CONTENT_LENGTH") and value)
        ]
        return Headers(raw=lines)

    @property
    def user(self) -> str | None:
        return user_id(self._environ.get("REMOTE_USER"))

    def call_here(self, hook: Callable[..., Any], *arguments: object) -> Any:
        if not self.may_read_body(arguments):
            return hook(*arguments)
        with self.keeping_body():
            return hook(*arguments)

    def may_read_body(self, arguments: tuple[object, ...]) -> bool:
        """Whether there may be a body, and a hook with these arguments could reach it."""
        environ = self._environ
        has_body = environ.get("CONTENT_LENGTH") or "HTTP_TRANSFER_ENCODING" in environ
        return bool(has_body or self._method != "GET") and arguments[0] is self

    def keeping_body(self) -> AbstractContextManager[None]:
        """What a hook reads of the body inside this block is still there for the app."""
        return keeping_wsgi_body(self._environ) if "wsgi.input" in self._environ else nullcontext()

    def header(self, name: bytes) -> bytes | None:
        value = self._environ.get(_environ_key(name))
        return None if value is None else _bytes_of(value)

    def joined_header(self, name: bytes, separator: bytes = b",") -> bytes | None:
        return self.header(name)  # a WSGI server has already joined the lines

    def _query_string(self) -> str:
        if self._raw is not self._environ:  # Django under ASGI has decoded its copy as UTF-8
            return _query_string_of(self._raw)
        return str(self._environ.get("QUERY_STRING", ""))

    def peer(self) -> str | None:
        return self._environ.get("REMOTE_ADDR")


def key_in(kind: str, value: bytes) -> bytes:
    """The API key in what a source of this kind has read. Empty if there is none."""
    if kind == "bearer":
        value = value[7:] if value[:7].lower() == b"bearer " else b""
    return value.strip() if len(value) <= LONGEST_API_KEY else b""


def key_text(key: bytes) -> str:
    """An API key for hooks. Bytes that are not UTF-8 are spelled out, so no two keys merge."""
    return key.decode("utf-8", "backslashreplace")


def user_id(user: Any) -> str | None:
    """The id of a Starlette, Django or Litestar user, unless it is the anonymous one."""
    if user is None or isinstance(user, str):
        return user or None
    if not _is_signed_in(user):
        return None
    if type(user) is int or isinstance(user, UUID):
        return str(user)
    for name in _USER_ID_ATTRIBUTES:
        with suppress(Exception):  # these are other libraries' properties, and some only raise
            value = user[name] if isinstance(user, Mapping) else getattr(user, name)
            if value not in (None, ""):
                return str(value)
    return None


def _is_signed_in(user: Any) -> bool:
    """Starlette's and Django's users say so. Litestar sets a user only for one who is."""
    with suppress(Exception):  # a lazy user may raise
        if isinstance(user, Mapping):
            return bool(user and user.get("is_authenticated", True))
        return bool(user and getattr(user, "is_authenticated", True))
    return False


def _last_cookie(line: bytes, name: bytes) -> bytes:
    # Read as Latin-1, the last byte of a character such as "à" would be stripped as a space.
    cookies = cookie_parser(line.decode("ascii", "surrogateescape"))
    value = cookies.get(name.decode("ascii", "surrogateescape"), "")
    return value.encode("latin-1", "surrogateescape")


def _query_string_of(scope: Mapping[str, Any]) -> str:
    return bytes(scope.get("query_string", b"")).decode("latin-1")


@lru_cache(maxsize=256)
def _environ_key(name: bytes) -> str:
    key = name.decode().upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


def _bytes_of(text: str) -> bytes:
    """The bytes behind text that was read as Latin-1, as WSGI prescribes."""
    return text.encode("latin-1", "backslashreplace")
