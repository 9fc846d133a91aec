"""Bans as the first version to have them stored them, read back through the public API.

bans_v1/notes.json is frozen data: the text of each note, by name. At the fake clock's start,
198.51.100.1 was refused three times and so banned, and 198.51.100.2 twice. By hand, a user was
banned with no end, acme was banned for an hour, and ann was banned and unbanned.
"""

import json
from pathlib import Path

from asgi_ratelimit import Ban, Caller, Limiter
from tests.support.sites import WsgiSite
from tests.support.stored_notes import put_notes
from tests.support.stores import only_on

SAMPLES = Path(__file__).with_name("bans_v1")
NOTES = json.loads((SAMPLES / "notes.json").read_text("utf-8"))


@only_on(["file", "sqlite", "postgres", "redis"])
def test_bans_refusals_and_earlier_bans_are_kept(store, clock, request):
    on_redis = {f"{{notes}}:{name}": f"5eed {text}" for name, text in NOTES.items()}
    put_notes(store, request, NOTES, on_redis=on_redis)
    limiter = Limiter.from_file(SAMPLES / "policy.toml", store=store.url, clock=clock)
    request.addfinalizer(limiter.close)
    app = WsgiSite(limiter).route("/login")
    clock.advance(100)
    assert set(limiter.bans()) == {
        Ban(Caller.from_ip("198.51.100.1"), 800, "refused 3 times by 'login'"),
        Ban(Caller.from_user("auth0|Zoë"), None, "fraud"),
        Ban(Caller("acme"), 3500, None),
    }
    assert app.get(user="auth0|Zoë").status == 403

    app.get("/login", peer="198.51.100.2")
    assert app.get(peer="198.51.100.2").headers["retry-after"] == "900"
    clock.advance(800)
    app.statuses(3, "/login", peer="198.51.100.1")
    assert app.get(peer="198.51.100.1").headers["retry-after"] == "7200"
