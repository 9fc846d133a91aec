"""Ruling out quickly that a path will be redirected, so that its framework need not be asked."""

from collections.abc import Iterable, Iterator

from ..policy.paths import PathIndex, may_span_segments
from .table import AppRoute


class RedirectablePaths:
    """Contains every path that an app with these routes might redirect, and a few more."""

    def __init__(self, routes: Iterable[AppRoute]) -> None:
        self._literal: set[str] = set()
        self._with_parameters: PathIndex[str] = PathIndex()
        # Whether any template in that index could fit a path that has no trailing slash.
        self._has_bare_template = False
        for template in {each for route in routes for each in _redirectable_templates(route)}:
            if "{" in template:
                self._with_parameters.add(template, template)
                self._has_bare_template |= not template.endswith("/")
            else:
                self._literal.add(template)

    def __contains__(self, path: str) -> bool:
        if path in self._literal or "//" in path:
            return True
        may_fit = self._has_bare_template or path.endswith("/")
        return may_fit and bool(self._with_parameters.candidates(path))


def _redirectable_templates(route: AppRoute) -> Iterator[str]:
    """Those that a path must fit, if it is to be redirected on account of this route."""
    template = route.template
    stem, _, last_segment = template.rpartition("/")
    if route.may_redirect:
        yield template
    for spelling in (template, *route.aliases):
        yield spelling.removesuffix("/") if spelling.endswith("/") else spelling + "/"
    if may_span_segments(last_segment):  # which may be empty, as at the root of a mount
        yield stem
