"""The log of events as the first version to have one stored it.

events_v1/notes.json is frozen data: the text of each note, by name, after `tell_others`.
"""

import json
from pathlib import Path

from asgi_ratelimit import Caller
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from tests.support.stored_notes import put_notes
from tests.support.stores import only_on

NOTES = json.loads((Path(__file__).with_name("events_v1") / "notes.json").read_text("utf-8"))


def tell_others(limiter):
    limiter.invalidate("acme")
    limiter.invalidate(Caller.from_user("auth0|Zoë"))
    limiter.invalidate()
    limiter.pause("default", "acme", 60)
    limiter.ban("acme", 60)


@only_on(["file", "sqlite", "redis"])
def test_the_log_is_read_and_the_same_calls_add_the_same_events(store, request):
    put_notes(store, request, NOTES, on_redis={"{broadcast}:events:v1": NOTES["events:v1"]})
    limiter = store.limiter("3/day", prefix="sample.app")
    log = engine_of(limiter).start().backend.shared().events
    first_id, *_ = NOTES["events:v1"].split()

    def read(id):
        return [(x.kind, x.payload) for x in run_blocking(log.events_from(BLOCKING, id))]

    stored = read(first_id)
    assert [kind for kind, _ in stored] == [*["invalidate"] * 3, "pause", "bans"]
    assert read("unknown") == stored[-1:]
    tell_others(limiter)
    added = read(first_id)[len(stored) :]
    assert [kind for kind, _ in added] == [kind for kind, _ in stored]
    assert added[-2:] == stored[-2:]
    assert "acme" not in str(added[:3])  # an id may be a secret, so only its digests are sent
