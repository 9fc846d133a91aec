"""A process that has reached its limit on threads."""

import threading
from unittest import mock


def no_new_threads():
    """Only the limiter's threads are refused, so that the test's servers go on."""
    start = threading.Thread.start

    def start_unless_ours(thread):
        if thread.name.startswith("ratelimit-"):
            raise RuntimeError("can't start new thread")
        start(thread)

    return mock.patch.object(threading.Thread, "start", start_unless_ours)
