"""From lines to requests in order of time, keeping count of what had to be left out."""

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from ...core.units import MINUTE
from .common_format import read_common
from .envelopes import out_of_docker_records, without_prefixes
from .json_format import JsonReader
from .proxy_formats import (
    ALB_START,
    CLOUDFRONT_HEADER,
    ENVOY_START,
    CloudFrontReader,
    read_alb,
    read_envoy,
)
from .record import LoggedRequest, Unreadable

# A line that is up to this many lines out of order is sorted into place.
SORTED_LINES = 50_000
# A line that sorting misses is replayed late if it is at most this old. An older one is left out,
# since replaying many of them at one moment would invent a burst.
_TOLERATED_DELAY = MINUTE
_MOST_EXAMPLES = 5


class BadLine(NamedTuple):
    number: int
    reason: str
    text: str


class LogReader:
    def __init__(self, own_field_names: Mapping[str, str]) -> None:
        self._json = JsonReader(own_field_names)
        self._cloudfront: CloudFrontReader | None = None
        self.lines = self.unreadable = self.too_late = 0
        self.examples: list[BadLine] = []

    def requests(self, lines: Iterable[str]) -> Iterator[LoggedRequest]:
        """The requests in the lines, in order of time."""
        latest = 0
        for request in _nearly_sorted(self._parsed(lines)):
            if request.time >= latest:
                latest = request.time
                yield request
            elif latest - request.time <= _TOLERATED_DELAY:
                yield request._replace(time=latest)
            else:
                self.too_late += 1

    def _parsed(self, lines: Iterable[str]) -> Iterator[LoggedRequest]:
        for number, whole_line in out_of_docker_records(lines):
            line = without_prefixes(whole_line)
            if not line or line[0] == "#":
                if line.startswith(CLOUDFRONT_HEADER):
                    self._cloudfront = CloudFrontReader(line)
                continue
            self.lines += 1
            try:
                yield self._read(line)
            except Unreadable as error:
                self.unreadable += 1
                self._keep_example(BadLine(number, str(error), whole_line))

    def _read(self, line: str) -> LoggedRequest:
        """Each line shows its own format, so logs of several kinds can be joined."""
        if line[0] == "{":
            return self._json.read(line)
        if ENVOY_START.match(line):
            return read_envoy(line)
        if ALB_START.match(line):
            return read_alb(line)
        if self._cloudfront and '"' not in line:  # CloudFront encodes every quote
            return self._cloudfront.read(line)
        return read_common(line)

    def _keep_example(self, line: BadLine) -> None:
        """Keep the first few unreadable lines, and after those the first one for each reason."""
        is_new = all(line.reason != each.reason for each in self.examples)
        if is_new or len(self.examples) < _MOST_EXAMPLES:
            self.examples.append(line)


def _nearly_sorted(requests: Iterable[LoggedRequest]) -> Iterator[LoggedRequest]:
    """Sorting in overlapping batches is far quicker than a heap on lines that are mostly sorted."""
    by_time = attrgetter("time")
    held: list[LoggedRequest] = []
    for request in requests:
        held.append(request)
        if len(held) == 2 * SORTED_LINES:
            held.sort(key=by_time)
            yield from held[:SORTED_LINES]
            del held[:SORTED_LINES]
    yield from sorted(held, key=by_time)
