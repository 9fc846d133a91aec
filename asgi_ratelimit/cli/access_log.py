"""Reading access logs, plain or compressed, into requests in order of time."""

import gzip
import io
import json
import os
import re
import stat
import sys
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ..core.units import MINUTE
from .log_formats import LineParser, LoggedRequest, Unreadable
from .output import Failure, Misuse, console

_LONGEST_LINE = 64 * 1024
_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"BZh": "bzcat",
    b"\xfd7zX": "xzcat",
    b"(\xb5/\xfd": "zstdcat",
    b"PK\3\4": "funzip",
}
_BLOCK = 256 * 1024
# Concatenated files leave byte-order marks, log rotation leaves NULs, and old editors add Ctrl-Z.
_PADDING = " \t\r\n\ufeff\0\x1a\xa0"
_COLOUR = re.compile(r"\x1b\[[0-9;]*+[mK]")
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]++(?:Z|[-+][\d:]++)"
_PREFIXES = re.compile(
    rf"""(?:(?:
        [\w.@-]++\ ++\|                                     # docker compose logs
      | (?:<\d++>)?(?:[A-Z][a-z]{{2}}\ ++\d++\ [\d:]{{8}}|{_TIMESTAMP})
        \ [\w.-]++\ [\w./-]++(?:\[\d++\])?:                 # syslog: time, host and program
      | {_TIMESTAMP}(?:\ std(?:out|err)\ F)?                # --timestamps; Kubernetes' files
    )(?:\s++|$))++""",
    re.VERBOSE,
)
# Docker splits a longer line into records of this many bytes. Only the last ends in a newline.
_DOCKER_RECORD_BYTES = 16 * 1024

# A line that is up to this many lines out of order is sorted into place.
SORTED_LINES = 50_000
# A line that sorting misses is replayed late if it is at most this old. An older one is left out,
# since replaying many of them at one moment would invent a burst.
_TOLERATED_DELAY = MINUTE
_MOST_EXAMPLES = 5


def read_lines(name: str, warnings: list[str]) -> Generator[str, None, None]:
    """A line that is too long is cut short, so that none can fill the memory."""
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise Misuse(f"{name}: cannot be read ({error.strerror}); check the path") from None
        try:
            text = _as_text(_with_progress_bar(file, stack), name)
            is_start = True
            while piece := text.readline(_LONGEST_LINE):
                if is_start:
                    yield piece
                is_start = piece[-1] == "\n"
        except (EOFError, zlib.error, gzip.BadGzipFile):
            warnings.append("the gzip data is cut short or damaged; only its start was replayed")
        except OSError as error:
            raise Failure(f"{name}: reading failed ({error.strerror})") from None


def _as_text(file: Any, name: str) -> io.TextIOWrapper:
    stream: Any = io.BufferedReader(file, _BLOCK)
    for magic, program in _OTHER_ARCHIVES.items():
        if stream.peek().startswith(magic):
            raise Misuse(f"{name}: only gzip is read directly; pipe it through {program} to '-'")
    if stream.peek().startswith(_GZIP):
        stream = gzip.GzipFile(fileobj=stream)
    is_wide = stream.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    return io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8", "backslashreplace")


def _with_progress_bar(file: BinaryIO, stack: ExitStack) -> BinaryIO:
    progress = Progress(
        *("Replaying", BarColumn(), DownloadColumn(), TimeRemainingColumn()),
        console=console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    watched = stack.enter_context(progress).wrap_file(file, total=0)
    progress.tasks[0].total = None  # a pipe has no size, and `wrap_file` insists on one
    with suppress(OSError):
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            progress.tasks[0].total = status.st_size
    return watched


class LogReader:
    def __init__(self, own_field_names: Mapping[str, str]) -> None:
        self._parser = LineParser(own_field_names)
        self.lines = self.unreadable = self.too_late = 0
        # Of unreadable lines: the number, the reason and the text.
        self.examples: list[tuple[int, str, str]] = []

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
        for number, whole_line in _out_of_docker_records(lines):
            line = (
                _COLOUR.sub("", whole_line).strip(_PADDING) if "\x1b" in whole_line else whole_line
            )
            if prefixes := _PREFIXES.match(line):
                line = line[prefixes.end() :]
            if not line or line[0] == "#":
                self._parser.note_comment(line)
                continue
            self.lines += 1
            try:
                yield self._parser.read(line)
            except Unreadable as error:
                self.unreadable += 1
                # The first few are kept, and after those the first one for each reason.
                is_new = all(str(error) != reason for _, reason, _ in self.examples)
                if is_new or len(self.examples) < _MOST_EXAMPLES:
                    self.examples.append((number, str(error), whole_line))


def _out_of_docker_records(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number. A record of Docker's json-file driver gives the line inside it."""
    unfinished: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(lines, start=1):
        line = line.strip(_PADDING)
        record = None
        if line.startswith("{") and '"log"' in line:
            with suppress(ValueError, RecursionError):
                record = json.loads(line)
        match record:
            case {"log": str(part), "stream": "stdout" | "stderr" as stream}:
                first_number, start = unfinished.pop(stream, (number, ""))
                text = (start + part)[:_LONGEST_LINE]
                is_full = len(part.encode("utf-8", "replace")) >= _DOCKER_RECORD_BYTES
                if is_full and not part.endswith("\n"):
                    unfinished[stream] = first_number, text
                else:
                    yield first_number, text.strip(_PADDING)
            case _:
                yield number, line
    yield from unfinished.values()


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
