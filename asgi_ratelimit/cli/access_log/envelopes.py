"""What Docker, Kubernetes and syslog put around the lines that a server wrote."""

import json
import re
from collections.abc import Iterable, Iterator

from .source import LONGEST_LINE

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


def without_prefixes(line: str) -> str:
    if "\x1b" in line:
        line = _COLOUR.sub("", line).strip(_PADDING)
    found = _PREFIXES.match(line)
    return line[found.end() :] if found else line


def out_of_docker_records(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number. A record of Docker's json-file driver gives the line inside it."""
    unfinished: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(lines, start=1):
        line = line.strip(_PADDING)
        if not line.startswith("{") or '"log"' not in line:
            yield number, line
            continue
        match _loaded(line):
            case {"log": str(part), "stream": "stdout" | "stderr" as stream}:
                first_number, start = unfinished.pop(stream, (number, ""))
                text = (start + part)[:LONGEST_LINE]
                is_full = len(part.encode("utf-8", "replace")) >= _DOCKER_RECORD_BYTES
                if is_full and not part.endswith("\n"):
                    unfinished[stream] = first_number, text
                else:
                    yield first_number, text.strip(_PADDING)
            case _:
                yield number, line
    yield from unfinished.values()


def _loaded(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
