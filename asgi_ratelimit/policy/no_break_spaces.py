"""No-break spaces, which come with text that is copied from a web page.

Between tokens and as indentation they are read as plain spaces. Inside a string they are kept.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

NO_BREAK_SPACE = "\xa0"

Span = tuple[int, int]

_QUOTED = r'"(?:[^"\\\n]++|\\.)*+"?'
_JSON_STRING = re.compile(_QUOTED)
# Comments are matched so that a quote in one does not start a string.
_TOML_STRING_OR_COMMENT = re.compile(
    rf'"""(?:[^"\\]++|\\.|"(?!""))*+"{{0,5}}|{_QUOTED}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
# In a string of several lines, the space around a line break is layout and not content.
_LINE_WITHOUT_MARGINS = re.compile(r"\S(?:[^\n]*\S)?")


def as_plain_spaces(text: str, except_in: Iterable[Span] = ()) -> str:
    """`except_in` gives the strings, in order. It is not read if there is nothing to replace."""
    if NO_BREAK_SPACE not in text:
        return text
    plain = text.replace(NO_BREAK_SPACE, " ")
    pieces, done = [], 0
    for start, end in except_in:
        for line in _LINE_WITHOUT_MARGINS.finditer(text, start, end):
            if NO_BREAK_SPACE in line[0]:
                pieces += [plain[done : line.start()], line[0]]
                done = line.end()
    return "".join(pieces) + plain[done:]


def json_strings(text: str) -> Iterator[Span]:
    return (found.span() for found in _JSON_STRING.finditer(text))


def toml_strings(text: str) -> Iterator[Span]:
    return (found.span() for found in _TOML_STRING_OR_COMMENT.finditer(text))


def yaml_strings(text: str, loader: Any) -> Iterator[Span]:
    """YAML's strings need no quotes, so only its own scanner can find them."""
    import yaml

    for token in yaml.scan(as_plain_spaces(text), loader):
        if isinstance(token, yaml.ScalarToken):
            start, end = token.start_mark.index, token.end_mark.index
            if token.style in ("|", ">"):  # a block's first line is its header
                start += len(text[start:end].partition("\n")[0])
            yield start, end
