"""The routes of a Django project. Django itself tells the middleware which view it has chosen.

Django is imported only inside functions, since this module is also loaded where it is absent.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ..identity.request import Request
from .django_patterns import PathForms, path_forms
from .endpoints import View, ViewReader
from .table import AppRoute, Reading, RouteMatch, RouteTable
from .wrappers import closure_of, unwrapped

# Where the middleware leaves the HttpRequest, in `request.raw`.
REQUEST_KEY = "django.request"


def read(app: Any, reading: Reading) -> RouteTable | None:
    if not is_django(app) or reading.is_mounted:
        return None
    from django.conf import settings
    from django.urls import get_resolver

    table = DjangoTable(get_resolver(), reading.views)
    known = ("django.", "asgi_ratelimit.")
    table.has_foreign_middleware = not all(name.startswith(known) for name in settings.MIDDLEWARE)
    table.applies_marks = limiter_position() is not None
    return table


def read_every_urlconf(reader: ViewReader) -> RouteTable | None:
    """For a limited project: its URLconf, and the others that `request.urlconf` may name."""
    if "django.core.handlers" not in sys.modules or limiter_position() is None:
        return None
    from django.urls import get_resolver

    table = DjangoTable(get_resolver(), reader)
    for module in list(sys.modules.values()):
        if isinstance(patterns := inspect.getattr_static(module, "urlpatterns", None), list):
            table.add_routes(patterns)
    return table


def is_django(app: object) -> bool:
    return any(base.__module__.startswith("django.core.handlers") for base in type(app).__mro__)


def limiter_position() -> int | None:
    """Where our middleware, or a subclass of it, is in the MIDDLEWARE setting."""
    from django.conf import settings
    from django.utils.module_loading import import_string

    for position, name in enumerate(settings.MIDDLEWARE if settings.configured else ()):
        bases = getattr(import_string(name), "__mro__", ())
        if any(base.__module__ == "asgi_ratelimit.django" for base in bases):
            return position
    return None


class DjangoTable(RouteTable):
    has_aliases = True

    def __init__(self, resolver: Any, reader: ViewReader) -> None:
        from django.conf import settings

        self._resolver, self._reader = resolver, reader
        self._suffix_name = getattr(settings, "REST_FRAMEWORK", {}).get("FORMAT_SUFFIX_KWARG")
        # By id, with the callback itself to keep that id from being used again.
        self._views: dict[int, tuple[object, View]] = {}
        self._forms: dict[tuple[Any, ...], PathForms] = {}
        self.sources, self.routes = [], []
        self.add_routes(resolver.url_patterns)
        forms = self._forms.values()
        self._locale = next((each.locale for each in forms if each.locale), None)
        self._has_suffixes = any(each.suffix for each in forms)
        self._has_other_aliases = any(each.locale or each.is_unanchored for each in forms)

    def add_routes(self, patterns: list[Any]) -> None:
        """A pattern with a format suffix is an alias of the one without, if there is that too."""
        positions: dict[tuple[str, int], int] = {}
        for chain in _chains(patterns):
            forms, view = self._forms_of(chain), self._view(chain[-1].callback)
            key = forms.template.rstrip("/"), id(view)
            if forms.suffix and key in positions:
                plain = self.routes[positions[key]]
                self.routes[positions[key]] = plain._replace(aliases=plain.aliases + forms.aliases)
            else:
                positions[key] = len(self.routes)
                may_redirect = forms.locale is not None
                self.routes.append(
                    AppRoute(forms.template, None, view, forms.aliases, may_redirect)
                )

    def match(self, resolved: Any, method: str) -> RouteMatch:
        """From Django's own `ResolverMatch`."""
        parameters = {name: str(value) for name, value in resolved.kwargs.items()}
        return RouteMatch(self._view(resolved.func).on(method), parameters)

    def main_path(self, request: Request) -> str:
        path = request.path
        resolved = getattr(request.raw.get(REQUEST_KEY), "resolver_match", None)
        if resolved is None and (self._has_other_aliases or (self._has_suffixes and "." in path)):
            path, resolved = self._resolve(path)
        if resolved is None or not resolved.tried:
            return path
        forms = self._forms_of(resolved.tried[-1])  # the last patterns tried are those that matched
        return forms.main_path(path, resolved.kwargs)

    def redirects(self, request: Request, path: str) -> bool:
        """Django's middleware turns a 404 into a redirect that adds a slash or a language."""
        from django.conf import settings

        own_request = request.raw.get(REQUEST_KEY)
        urlconf = getattr(own_request, "urlconf", None)

        def resolves(candidate: str) -> bool:
            _, resolved = self._resolve(candidate, urlconf)
            return resolved is not None

        if getattr(own_request, "resolver_match", None) or resolves(path):
            return False
        targets = [f"/{self._locale.language_prefix}{path[1:]}"] if self._locale else []
        # From outside Django, a 404 is not certain: other middleware may add the slash silently.
        has_common = "django.middleware.common.CommonMiddleware" in settings.MIDDLEWARE
        if settings.APPEND_SLASH and not path.endswith("/") and (has_common or own_request):
            targets += [each + "/" for each in (path, *targets)]
        return any(map(resolves, targets))

    def _resolve(self, path: str, urlconf: Any = None) -> tuple[str, Any]:
        """The path as it was resolved, and its ResolverMatch or None.

        Only the active language's prefix resolves, and outside Django that may be any language.
        """
        from django.urls import get_resolver
        from django.utils.translation import get_language_from_path

        candidates = [path]
        if self._locale and get_language_from_path(path):
            _, _, rest = path[1:].partition("/")
            candidates.append(f"/{self._locale.language_prefix}{rest}")
        elif self._locale and not self._locale.prefix_default_language:
            candidates.append(f"/{self._locale.language_prefix}{path[1:]}")
        for candidate in candidates:
            with suppress(Exception):  # Resolver404, or whatever the project's converters raise
                resolver = get_resolver(urlconf) if urlconf else self._resolver
                return candidate, resolver.resolve(candidate)
        return path, None

    def _forms_of(self, chain: Sequence[Any]) -> PathForms:
        key = tuple(chain)
        if (forms := self._forms.get(key)) is None:
            forms = self._forms[key] = path_forms(chain, self._suffix_name or "format")
        return forms

    def _view(self, callback: Any) -> View:
        """Also reads views from another URLconf, which a request may name."""
        if id(callback) not in self._views:
            view = _ninja_view(callback, self._reader) or self._reader.read(callback)
            self._views[id(callback)] = callback, view
        _, view = self._views[id(callback)]
        return view


def _chains(patterns: list[Any], resolvers: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each URL pattern, after the resolvers that include it."""
    for each in patterns:
        if hasattr(each, "url_patterns"):
            yield from _chains(each.url_patterns, (*resolvers, each))
        else:
            yield *resolvers, each


def _ninja_view(callback: Any, reader: ViewReader) -> View | None:
    """django-ninja routes to a PathView's method, or a closure over it, that picks an operation."""
    for each in unwrapped(callback):
        path_view: Any = getattr(each, "__self__", None) or closure_of(each).get("self")
        if any(base.__module__ == "ninja.operation" for base in type(path_view).__mro__):
            handlers: dict[str, Any] = {}
            for operation in getattr(path_view, "operations", ()):
                handlers = dict.fromkeys(operation.methods, operation.view_func) | handlers
            return reader.read_with_handlers(callback, handlers)
    return None
