import flask
import pytest

from asgi_ratelimit import WSGIRateLimitMiddleware


def policy(*rules):
    return {"plans": {"p": "100/minute"}, "routes": list(rules)}


def test_a_rule_covers_a_path_info_with_no_leading_slash(make):
    app = flask.Flask(__name__)
    app.add_url_rule("/export", "export", lambda: "ok")
    limiter = make(policy({"match": "/export", "cost": 20}))
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter=limiter)
    # What a server makes of /apiexport when it strips SCRIPT_NAME as a plain prefix.
    environ = {"SCRIPT_NAME": "/api", "PATH_INFO": "export"}
    response = app.test_client().get("/", environ_overrides=environ)
    assert (response.text, response.headers["X-RateLimit-Remaining"]) == ("ok", "80")


@pytest.mark.parametrize("name", ["%0A", "%0A%0A"])
def test_a_rule_covers_a_parameter_that_is_only_newlines(site, make, name):
    rules = {"match": "/names/{name}", "cost": 20}, {"match": "/{rest:path}", "cost": 0}
    answer = site(make(policy(*rules))).route("/names/{name}").get(f"/names/{name}")
    assert (answer.status, answer.remaining) == (200, 80)
