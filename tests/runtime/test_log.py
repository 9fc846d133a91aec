"""The log says a thing once, or sparingly, and remembers little."""

import gc
import logging
import weakref

from asgi_ratelimit.runtime.log import Log


class Topic:
    pass


def test_a_topic_is_said_once(logged):
    log = Log()
    for topic in ("a", "a", ("a", 1), ("a", 1)):
        log.once(topic, logging.WARNING, "about %s", topic)
    assert logged() == ["about a", "about ('a', 1)"]


def test_lines_on_one_topic_are_held_back(logged):
    log = Log()
    for topic in "aaba":
        log.sparingly(topic, logging.WARNING, "about %s", topic)
    assert logged() == ["about a", "about b"]


def test_a_topic_is_not_kept_alive():
    log, topic = Log(), Topic()
    log.once(("unit", topic), logging.DEBUG, "said")
    log.sparingly(("unit", topic), logging.DEBUG, "said")
    assert log.has_said(("unit", topic))
    reference = weakref.ref(topic)
    del topic
    gc.collect()
    assert reference() is None


def test_the_oldest_topics_are_forgotten():
    log = Log()
    for topic in range(20_000):
        log.once(topic, logging.DEBUG, "said")
    assert log.has_said(19_999)
    assert not log.has_said(0)
