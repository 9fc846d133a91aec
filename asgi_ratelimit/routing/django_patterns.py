"""Turning Django's URL patterns into templates such as `/users/{id}`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..policy.paths import PARAMETER
from .table import from_angle_brackets

_NAMED_GROUP = re.compile(r"\(\?P<(?P<name>\w+)>(?P<body>[^()]*)\)")
_NEGATED_SET = re.compile(r"\[\^[^\]]*/[^\]]*\]")
_ESCAPED_SIGN = re.compile(r"\\([^\w\\()\[\]{}?*+|])")
_REGEX_SYNTAX = re.compile(r"[\\()\[\]?*+|]")
_GROUP_NAME = re.compile(r"(?:\(\?P<|{)([a-zA-Z_]\w*)")
# What REST framework's `format_suffix_patterns` appends to a `path` and to a `re_path`.
_ROUTE_SUFFIX = re.compile(r"<drf_format_suffix\w*:(?P<name>\w+)>$")
_REGEX_SUFFIX = r"\\\.\(\?P<(?P<name>{})>[^/]*\)/\?\$$"
_PATH_SUFFIX = re.compile(r"\.[^./]*/?\n?\Z")


class PathForms(NamedTuple):
    """The paths that one URL pattern serves."""

    # Without a language prefix or a format suffix.
    template: str
    # The language prefix that `i18n_patterns` adds, if any: a LocalePrefixPattern.
    locale: Any
    # The parameter that holds a format suffix, as in `/exports.json`.
    suffix: str | None
    # Whether it is a regular expression without anchors, which allows other text around it.
    is_unanchored: bool

    @property
    def aliases(self) -> tuple[str, ...]:
        ending = self.template + (f".{{{self.suffix}}}" if self.suffix else "")
        forms = [ending, "/{language}" + ending] if self.locale else [ending]
        return tuple(form for form in forms if form != self.template)

    def main_path(self, path: str, values: Mapping[str, Any]) -> str:
        """`path`, which Django has resolved to this pattern, as `template` spells it."""
        if self.is_unanchored:
            return PARAMETER.sub(lambda found: str(values.get(found["name"], "")), self.template)
        if self.locale:
            path = "/" + path.removeprefix("/").removeprefix(self.locale.language_prefix)
        return _PATH_SUFFIX.sub("", path) if self.suffix else path


def path_forms(chain: Sequence[Any], suffix_name: str) -> PathForms:
    """`chain` is the resolvers that lead to a URL pattern, and then that pattern."""
    template, locale, suffix, is_unanchored, is_exact = "/", None, None, False, True
    for each in chain:
        kind, text = type(each.pattern).__name__, str(each.pattern)
        if kind == "LocalePrefixPattern":
            locale = each.pattern
            continue
        is_regex = kind == "RegexPattern"
        ending = re.compile(_REGEX_SUFFIX.format(suffix_name)) if is_regex else _ROUTE_SUFFIX
        if found := ending.search(text):
            suffix, text = found["name"], text[: found.start()] + ("$" if is_regex else "")
        if not is_regex:
            template += from_angle_brackets(text)
            continue
        part, is_plain = _from_regex(text)
        template, is_exact = template + part, is_exact and is_plain
        if text and not text.endswith("$"):  # Django then searches for it anywhere in the path
            is_open_ended = each is chain[-1] and not text.endswith("\\Z")
            is_unanchored = is_unanchored or is_open_ended or not text.startswith("^")
    # An empty expression is a catch-all, whose paths are not spellings of its prefix.
    is_catch_all = str(chain[-1].pattern) in ("", "^")
    return PathForms(template, locale, suffix, is_unanchored and is_exact and not is_catch_all)


def _from_regex(regex: str) -> tuple[str, bool]:
    """A template, and whether it says all that the regular expression does."""
    text = regex.lstrip("^").removesuffix("\\Z").rstrip("$").removesuffix("/?")
    text = _ESCAPED_SIGN.sub(r"\1", _NAMED_GROUP.sub(_parameter, text))
    syntax = _REGEX_SYNTAX.search(text)
    if syntax is None:
        return text, True
    # From the segment in which the rest of the syntax starts, it could match anything.
    known = text[: text.rfind("/", 0, syntax.start()) + 1]
    names = _GROUP_NAME.findall(text, len(known))
    return known + "{rest:path}" + "".join(f"{{{name}}}" for name in names), False


def _parameter(group: re.Match[str]) -> str:
    body = _NEGATED_SET.sub("", group["body"])
    may_hold_slash = "/" in body or ".*" in body or ".+" in body
    return f"{{{group['name']}:path}}" if may_hold_slash else f"{{{group['name']}}}"
