"""A refusal's wait counts the rollover that is to come."""

from datetime import UTC, datetime

import pytest

from asgi_ratelimit.testing import FakeClock
from tests.support.stores import only_on

DAY = 86400
pytestmark = only_on(["memory", "redis"])


@pytest.fixture
def clock():
    return FakeClock(start=datetime(2025, 3, 20, tzinfo=UTC))


@pytest.mark.parametrize(
    ("spent", "asked", "days"),
    [(70, 100, 1), (70, 130, 1), (70, 131, 2), (1, 150, 1), (100, 150, 2)],
)
def test_a_cost_that_needs_the_rollover_is_told_when_it_will_fit(store, spent, asked, days):
    limiter = store.limiter([{"quota": "100/day", "rollover": 50}])
    assert limiter.check("default", "ann", spent)
    assert limiter.check("default", "ann", asked).retry_after == days * DAY
    store.advance(days * DAY - 1)
    assert limiter.check("default", "ann", asked).retry_after == 1
    store.advance(1)
    assert limiter.check("default", "ann", asked)


@pytest.mark.parametrize(("spent", "asked"), [(1, 151), (0, 101)])
def test_waiting_does_not_help_beyond_the_rollover_or_before_any_use(store, spent, asked):
    limiter = store.limiter([{"quota": "100/day", "rollover": 50}])
    assert not spent or limiter.check("default", "ann", spent)
    never = store.limiter([{"quota": "100/month"}]).check("default", "bob", 101).retry_after
    assert limiter.check("default", "ann", asked).retry_after == never
