"""The requests. Each is built anew, as a server would, so no limiter sees an object twice."""

import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

KEYS = 1000
KEY_FORMAT = "sk-live-%024d"
_KEY_BYTES = KEY_FORMAT.encode()


def scope(path: str, key: int, client: str = "203.0.113.7") -> dict[str, Any]:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": b"",
        "client": (client, 50000),
        "server": ("127.0.0.1", 8000),
        "headers": [
            (b"host", b"api.example.com"),
            (b"user-agent", b"benchmark"),
            (b"accept", b"*/*"),
            (b"x-api-key", _KEY_BYTES % key),
        ],
    }


def scopes(keys: range) -> Iterator[dict[str, Any]]:
    return (scope("/", key) for key in itertools.cycle(keys))


def environs(keys: range) -> Iterator[dict[str, Any]]:
    for key in itertools.cycle(keys):
        yield {
            "REQUEST_METHOD": "GET",
            "SCRIPT_NAME": "",
            "PATH_INFO": "/",
            "QUERY_STRING": "",
            "SERVER_NAME": "127.0.0.1",
            "SERVER_PORT": "8000",
            "SERVER_PROTOCOL": "HTTP/1.1",
            "REMOTE_ADDR": "203.0.113.7",
            "HTTP_HOST": "api.example.com",
            "HTTP_USER_AGENT": "benchmark",
            "HTTP_ACCEPT": "*/*",
            "HTTP_X_API_KEY": KEY_FORMAT % key,
            "wsgi.version": (1, 0),
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BytesIO(),
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": True,
            "wsgi.multiprocess": False,
            "wsgi.run_once": False,
        }
