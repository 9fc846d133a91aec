"""Requests to the WSGI middleware with no framework in the way, for tests that need thousands."""

from typing import NamedTuple

from asgi_ratelimit import WSGIRateLimitMiddleware


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]


class QuickSite:
    def __init__(self, limiter):
        self.limiter = limiter
        self._app = WSGIRateLimitMiddleware(_ok, limiter=limiter)

    def get(self, path="/", *, user="", peer="198.51.100.7", query="", **headers):
        answers = []

        def start_response(status, lines, error=None):
            answers.append(Answer(int(status[:3]), {name.lower(): value for name, value in lines}))

        environ = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REMOTE_ADDR": peer,
            "REMOTE_USER": user,
            **{f"HTTP_{name.upper()}": value for name, value in headers.items()},
        }
        body = self._app(environ, start_response)
        b"".join(body)
        getattr(body, "close", list)()
        return answers[-1]

    def statuses(self, count, path="/", **options):
        return [self.get(path, **options).status for _ in range(count)]


def address(number):
    """A different one for each number below 2 ** 24."""
    return "10.{}.{}.{}".format(*number.to_bytes(3))


def _ok(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]
