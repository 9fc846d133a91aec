"""The routes of a Django project. Django itself tells the middleware which view it has chosen."""

import re
from collections.abc import Iterator, Sized
from typing import Any

from ..identity.request import Request
from .endpoints import View, ViewReader
from .table import AppRoute, RouteMatch, from_angle_brackets

_NAMED_GROUP = re.compile(r"\(\?P<(\w+)>[^()]*\)")


class DjangoTable:
    def __init__(self, resolver: Any, reader: ViewReader) -> None:
        self._reader = reader
        self._views: dict[int, tuple[object, View]] = {}
        self.sources: list[Sized] = []
        self.routes = list(self._walk(resolver.url_patterns, "/"))

    def match(self, resolved: Any, method: str) -> RouteMatch:
        """From Django's own `ResolverMatch`."""
        parameters = {name: str(value) for name, value in resolved.kwargs.items()}
        return RouteMatch(self._view(resolved.func).on(method), parameters)

    def _view(self, callback: Any) -> View:
        """Also serves views from another URLconf, which a request may name."""
        if id(callback) not in self._views:
            self._views[id(callback)] = callback, self._reader.read(callback)
        return self._views[id(callback)][1]

    def find(self, request: Request, path: str) -> None:
        return None

    def answers_preflight(self, request: Request, path: str) -> bool:
        return False

    def _walk(self, patterns: list[Any], prefix: str) -> Iterator[AppRoute]:
        for each in patterns:
            template = prefix + _template(each.pattern)
            if hasattr(each, "url_patterns"):
                yield from self._walk(each.url_patterns, template)
            else:
                yield AppRoute(template, None, self._view(each.callback))


def _template(pattern: Any) -> str:
    kind, text = type(pattern).__name__, str(pattern)
    if kind == "LocalePrefixPattern":
        return "{language:path}"
    if kind != "RegexPattern":
        return from_angle_brackets(text)
    text = _NAMED_GROUP.sub(r"{\1}", text.lstrip("^").removesuffix("\\Z").rstrip("$"))
    # From the first thing that is not plain, a regular expression could match anything.
    plain = re.split(r"[\\()\[\]?*+|]", text, maxsplit=1)[0]
    if plain == text:
        return text
    names = re.findall(r"\(\?P<(\w+)>|{(\w+)}", text[len(plain) :])
    return (
        plain[: plain.rfind("/") + 1] + "{rest:path}" + "".join(f"{{{a or b}}}" for a, b in names)
    )
