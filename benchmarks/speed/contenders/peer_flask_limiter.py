"""Flask-Limiter, with headers on, as a default limit or in the style "decorator"."""

from flask import request
from flask_limiter import Limiter

from .. import traffic
from ..setups import Contender, Setup
from .bare import flask_app


def _key() -> str:
    return request.environ.get("HTTP_X_API_KEY", "anonymous")


def build(setup: Setup) -> Contender:
    rate = f"{setup.daily_quota}/day"
    decorates = setup.style == "decorator"
    limiter = Limiter(
        _key,
        default_limits=[] if decorates else [rate],
        headers_enabled=True,
        strategy=setup.algorithm,
        storage_uri=setup.store,
    )
    app = flask_app(limiter.limit(rate)) if decorates else flask_app()
    limiter.init_app(app)
    return Contender(app, flask_app(), traffic.environs, is_wsgi=True)
