"""The routes of a Flask app."""

from typing import Any

import flask
from werkzeug.routing import MapAdapter

from ..identity.request import Request
from . import dispatcher_table
from .placement import inwards, is_flask
from .table import Observer, Reading, RouteTable
from .werkzeug_table import WerkzeugTable


def read(app: Any, reading: Reading) -> RouteTable | None:
    if not is_flask(app):
        return None
    # A dispatcher around the app's own `wsgi_app` gets each request first. It has already been
    # passed if we came through the original method.
    if not reading.is_mounted and not reading.is_through_method:
        for each in inwards(app):
            if table := dispatcher_table.read(each, reading):
                return table
    return FlaskTable(app, reading.views)


class FlaskTable(WerkzeugTable):
    def adapter_for(self, request: Request) -> MapAdapter:
        environ = request.raw
        if "wsgi.url_scheme" not in environ:  # the app is behind an ASGI adapter
            environ = {
                "wsgi.url_scheme": environ.get("scheme", "http"),
                "REQUEST_METHOD": request.method,
                "HTTP_HOST": request.headers.get("host", ""),
            }
        adapter: MapAdapter = self.app.create_url_adapter(
            self.app.request_class(environ, populate_request=False)
        )
        return adapter

    def observe(self, observer: Observer) -> None:
        preprocessors = self.app.url_value_preprocessors.setdefault(None, [])
        preprocessors.append(lambda endpoint, values: observer(flask.request.environ))
