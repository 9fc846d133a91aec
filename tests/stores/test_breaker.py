"""The circuit breaker that every store uses."""

import pytest

from asgi_ratelimit.core.units import MINUTE
from asgi_ratelimit.runtime.clock import GivenClock
from asgi_ratelimit.stores.breaker import Breaker
from asgi_ratelimit.stores.contract import Status, StoreError


def test_it_stays_open_until_a_probe_closes_it(clock):
    breaker = Breaker(clock=GivenClock(clock))
    assert breaker.status() == Status()
    assert breaker.open("no answer", maybe_applied=True).maybe_applied
    clock.advance(3600)
    with pytest.raises(StoreError, match="no answer") as raised:
        breaker.check()
    assert not raised.value.maybe_applied
    breaker.close()
    breaker.check()
    assert not breaker.status().is_down
    assert breaker.status().recovered_at > Status().recovered_at


def test_it_lets_a_call_try_again_in_time(clock):
    breaker = Breaker(MINUTE, GivenClock(clock))
    for _ in range(2):
        breaker.open("locked")
        clock.advance(59)
        assert breaker.status().is_down
        clock.advance(1)
        breaker.check()
        assert breaker.is_open
