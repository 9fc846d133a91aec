"""The log of recent events, which every backend keeps for the broadcast."""

import pytest

from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from asgi_ratelimit.stores.contract import Event
from asgi_ratelimit.stores.shared import MOST_BYTES, encode
from tests.support.stores import only_on


class EventLog:
    def __init__(self, store):
        self._log = engine_of(store.limiter("1/minute")).start().backend.shared().events

    def publish(self, *events):
        run_blocking(self._log.publish(BLOCKING, events))

    def read(self, id):
        return run_blocking(self._log.events_from(BLOCKING, id))


def test_events_are_read_in_order_from_a_known_one(store):
    log = EventLog(store)
    assert log.read("") == []
    events = [Event("a1", "ban", "Zoë\nb2 x 100%"), Event("b2", "x", ""), Event("c3", "x", "id:7")]
    log.publish(*events[:2])
    log.publish(events[2])
    assert [log.read(each.id) for each in events] == [events, events[1:], events[2:]]
    assert log.read("a") == log.read("") == events[2:]


def test_the_log_keeps_only_the_newest_events(store):
    log = EventLog(store)
    events = [Event(f"{n:04}", "x", "y" * 120) for n in range(400)]
    for start in range(0, 400, 100):
        log.publish(*events[start : start + 100])
    kept = events[-(MOST_BYTES // len(encode(events[:1]))) :]
    assert log.read(kept[0].id) == kept
    assert log.read(events[-len(kept) - 1].id) == events[-1:]


@only_on(["redis"])
@pytest.mark.parametrize("command", [("SET", "rubbish"), ("RPUSH", "rubbish")])
def test_the_stored_format_replaces_a_foreign_value(store, shared_redis, command):
    key, (name, value) = f"{store.prefix}:{{broadcast}}:events:v1", command
    shared_redis.call(name, key, value)
    log = EventLog(store)
    assert log.read("a1") == []
    log.publish(Event("a1", "invalidate", "id:a b"))
    with shared_redis.client(decode_responses=True) as client:
        assert client.get(key) == "\na1 invalidate id:a%20b"
        assert client.ttl(key) > 0
