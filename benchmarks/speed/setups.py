"""How a contender is described to its process, and what that process builds from it."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from . import traffic

OURS = "asgi_ratelimit"
# A unit takes 43 s to come back, so every key has state whenever its next request arrives.
# A plan such as 1,000,000/second would let a limiter forget each key between requests.
ADMITTING_QUOTA = 2000
# Each key's first request spends this, so all that are timed are refused.
REFUSING_QUOTA = 1
DAY_SECONDS = 86_400
SHARED_MEMORY = "shared memory"  # the `store` of a peer's multi-process backend


class InvalidRun(Exception):
    """A contender did not do the work, so its time would mean nothing."""


@dataclass(frozen=True)
class Setup:
    name: str
    builder: str  # a function in `contenders`, as `module.function`
    variant: str = ""  # for people; the fields below are what takes effect
    store: str | None = "memory://"
    algorithm: str = ""
    style: str = ""  # a way of installing it, which its builder defines
    daily_quota: int = ADMITTING_QUOTA
    scale: int = 1  # multiplies routes, customers and keys
    workers: int = 1
    older_redis_py: bool = False
    is_floor: bool = False  # shown, but no ratio is taken against it

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    @property
    def keys(self) -> int:
        return traffic.KEYS * self.scale

    @property
    def refuses(self) -> bool:
        return self.daily_quota == REFUSING_QUOTA

    @property
    def is_like_ours(self) -> bool:
        """Whether it sends headers and never admits double. Of the peers' algorithms, only this log
        of requests holds every span of one period to the limit."""
        return self.algorithm == "moving-window"

    @property
    def on_redis(self) -> bool:
        return (self.store or "").startswith("redis")


@dataclass(frozen=True)
class Contender:
    app: Any
    bare_app: Any
    # Given the numbers of the keys that make them, an endless supply of scopes or environs.
    requests: Callable[[range], Iterator[dict[str, Any]]] = traffic.scopes
    is_wsgi: bool = False
    sends_headers: bool = True
    cost: int = 1
    # Raises InvalidRun if the limiter cut a corner. Otherwise it may say which store was used.
    audit: Callable[[], str] = str
    # What the app's lifespan would do, as the servers run without one.
    start: Callable[[], Awaitable[None]] | None = None
    # With metrics on, how many answers of each status they have counted.
    counted: Callable[[], dict[int, int]] | None = None
