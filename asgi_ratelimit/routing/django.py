"""The routes of a Django project. Django itself tells the middleware which view it has chosen."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..core.errors import ConfigError
from ..identity.request import Request
from ..policy.routes import PARAMETER
from .introspection import class_of, closure_of, inherits_from, unwrapped
from .table import AppRoute, Reading, RouteTable, from_angle_brackets, spell_parameter
from .views import RouteMatch, View, ViewReader

# Where the middleware leaves the HttpRequest, in `request.raw`.
REQUEST_KEY = "django.request"
# Not compiled here, since this module is imported for apps of every framework.
_NAMED_GROUP = r"\(\?P<(?P<name>\w+)>(?P<body>[^()]*)\)"
_NEGATED_SET = r"\[\^[^\]]*/[^\]]*\]"
_ESCAPED_SIGN = r"\\([^\w\\()\[\]{}?*+|])"
_REGEX_SYNTAX = r"[\\()\[\]?*+|]"
_GROUP_NAME = r"(?:\(\?P<|{)([a-zA-Z_]\w*)"
# What REST framework's `format_suffix_patterns` appends to a `path` and to a `re_path`.
_ROUTE_SUFFIX = r"<drf_format_suffix\w*:(?P<name>\w+)>$"
_REGEX_SUFFIX = r"\\\.\(\?P<(?P<name>{})>[^/]*\)/\?\$$"
_PATH_SUFFIX = r"\.[^./]*/?\n?\Z"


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
        return re.sub(_PATH_SUFFIX, "", path) if self.suffix else path


def _path_forms(chain: Sequence[Any], suffix_name: str) -> PathForms:
    """`chain` is the resolvers that lead to a URL pattern, and then that pattern."""
    from django.urls.converters import get_converters

    spanning = {name for name, each in get_converters().items() if _may_hold_slash(each.regex)}
    template, locale, suffix, is_unanchored, is_exact = "/", None, None, False, True
    for each in chain:
        kind, text = type(each.pattern).__name__, str(each.pattern)
        if kind == "LocalePrefixPattern":
            locale = each.pattern
            continue
        is_regex = kind == "RegexPattern"
        ending = _REGEX_SUFFIX.format(suffix_name) if is_regex else _ROUTE_SUFFIX
        if found := re.search(ending, text):
            suffix, text = found["name"], text[: found.start()] + ("$" if is_regex else "")
        if not is_regex:
            template += from_angle_brackets(text, spanning)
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
    text = re.sub(_ESCAPED_SIGN, r"\1", re.sub(_NAMED_GROUP, _parameter, text))
    syntax = re.search(_REGEX_SYNTAX, text)
    if syntax is None:
        return text, True
    # From the segment in which the rest of the syntax starts, it could match anything.
    known = text[: text.rfind("/", 0, syntax.start()) + 1]
    names = re.findall(_GROUP_NAME, text[len(known) :])
    return known + "{rest:path}" + "".join(f"{{{name}}}" for name in names), False


def _parameter(group: re.Match[str]) -> str:
    return spell_parameter(group["name"], "path" if _may_hold_slash(group["body"]) else None)


def _may_hold_slash(regex: str) -> bool:
    regex = re.sub(_NEGATED_SET, "", regex)
    return "/" in regex or ".*" in regex or ".+" in regex


def read(app: Any, reading: Reading) -> RouteTable | None:
    if not is_django(app) or reading.is_mounted:
        return None
    from django.conf import settings

    table = DjangoTable(reading.views)
    known = ("django.", "asgi_ratelimit.")
    table.has_foreign_middleware = not all(name.startswith(known) for name in settings.MIDDLEWARE)
    table.applies_marks = limiter_position() is not None
    return table


def read_urlconf(reader: ViewReader) -> RouteTable | None:
    """The routes of this process's Django project, if it has one that is limited."""
    is_limited = "django.conf" in sys.modules and limiter_position() is not None
    return DjangoTable(reader) if is_limited else None


def is_django(app: object) -> bool:
    return inherits_from(type(app), "django.core.handlers")


def limiter_position() -> int | None:
    """Where our middleware, or a subclass of it, is in the MIDDLEWARE setting."""
    from django.conf import settings
    from django.utils.module_loading import import_string

    for position, name in enumerate(settings.MIDDLEWARE if settings.configured else ()):
        if inherits_from(import_string(name), "asgi_ratelimit.django"):
            return position
    return None


def configured_limiter() -> Any:
    from django.conf import settings
    from django.utils.module_loading import import_string

    limiter = getattr(settings, "RATELIMIT_LIMITER", None)
    fix = "set RATELIMIT_LIMITER to a Limiter or its dotted path, such as 'mysite.limits.limiter'"
    if limiter is None:
        raise ConfigError(f"settings: {fix}")
    try:
        return import_string(limiter) if isinstance(limiter, str) else limiter
    except ImportError as error:
        raise ConfigError(f"settings: {error}; {fix}") from error


def django_order_warnings() -> list[str]:
    from django.conf import settings

    position = limiter_position()
    ours, *later = [""] if position is None else settings.MIDDLEWARE[position:]
    return [
        f"MIDDLEWARE: put {name} before {ours}, or browsers may not be able to read a 429"
        for name in later
        if name.endswith("CorsMiddleware")
    ]


class DjangoTable(RouteTable):
    has_aliases = True

    def __init__(self, reader: ViewReader) -> None:
        from django.conf import settings
        from django.urls import get_resolver

        self._resolver, self._reader = get_resolver(), reader
        self._suffix_name = getattr(settings, "REST_FRAMEWORK", {}).get("FORMAT_SUFFIX_KWARG")
        # By id, with the callback itself to keep that id from being used again.
        self._views: dict[int, tuple[object, View]] = {}
        self._forms: dict[tuple[Any, ...], PathForms] = {}
        self.sources, self.routes = [], []
        self._add_routes(self._resolver.url_patterns)
        forms = self._forms.values()
        self._locale = next((each.locale for each in forms if each.locale), None)
        self._has_suffixes = any(each.suffix for each in forms)
        self._has_other_aliases = any(each.locale or each.is_unanchored for each in forms)

    def _add_routes(self, patterns: list[Any]) -> None:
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
                route = AppRoute(forms.template, None, view, forms.aliases, bool(forms.locale))
                self.routes.append(route)

    def may_serve(self, target: object) -> bool:
        """Middleware may set `request.urlconf` to one that nothing else names."""
        *_, innermost = layers = list(unwrapped(target))
        code = getattr(innermost, "__code__", None)
        arguments = code.co_varnames[: min(code.co_argcount, 2)] if code else ()
        return "request" in arguments or hasattr(class_of(layers), "as_view")

    def match(self, resolved: Any, method: str) -> RouteMatch:
        """From Django's own `ResolverMatch`."""
        return self._view(resolved.func).match(method, resolved.kwargs)

    def match_outside(self, request: Request) -> RouteMatch | None:
        """What Django would choose, for a request that does not pass through it."""
        _, resolved = self._resolve(request.path)
        return None if resolved is None else self.match(resolved, request.method)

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
            forms = self._forms[key] = _path_forms(chain, self._suffix_name or "format")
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
        if inherits_from(type(path_view), "ninja.operation"):
            handlers: dict[str, Any] = {}
            for operation in getattr(path_view, "operations", ()):
                handlers = dict.fromkeys(operation.methods, operation.view_func) | handlers
            return reader.read_with_handlers(callback, handlers)
    return None
