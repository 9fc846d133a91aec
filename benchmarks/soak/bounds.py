"""The documented bounds. Each counts the admissions in a ledger that go over it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from .client import Answer, Caller
from .plans import ALGORITHMS, LIMIT, PERIOD

# Each caller's admissions, in the order received.
Admissions = dict[Caller, list[Answer]]
# How many each caller had over the bound.
Bound = Callable[[Admissions], Counter[Caller]]

_NOTICING_SECONDS = 0.25


def admissions_in(ledger: Iterable[Answer]) -> Admissions:
    found: Admissions = {}
    for answer in ledger:
        if answer.caller.plan in ALGORITHMS:
            admitted = found.setdefault(answer.caller, [])
            if answer.admitted:
                admitted.append(answer)
    return found


def _over(admitted: Sequence[Answer]) -> int:
    """How many of one caller's admissions its algorithm forbids in the time that they span."""
    if not admitted:
        return 0
    periods = (max(a.received for a in admitted) - min(a.sent for a in admitted)) / PERIOD
    refill = int(LIMIT * periods) if admitted[0].caller.plan == "gcra" else LIMIT * int(periods)
    return max(0, len(admitted) - LIMIT - refill)


def _each(over: Callable[[list[Answer]], int]) -> Bound:
    return lambda admissions: Counter({who: over(each) for who, each in admissions.items()})


exact = _each(_over)


def plus_in_flight(in_flight: int, exhausted: Collection[Caller]) -> Bound:
    """`in_flight` more among all callers together, and none for those who had nothing left."""
    return lambda admissions: _less_in_flight(exact(admissions), in_flight, exhausted)


def _less_in_flight(
    over: Counter[Caller], allowance: int, never_excused: Collection[Caller]
) -> Counter[Caller]:
    for caller in over:
        if caller not in never_excused:
            excused = min(over[caller], allowance)
            over[caller] -= excused
            allowance -= excused
    return over


def plus_each_hosts_share(in_flight: int, exact_for: Collection[Caller]) -> Bound:
    """For hosts whose shares add up to 1: one limit more, and `in_flight` among all callers.

    `exact_for` get no more than the limit, because every host knew their latest figure.
    """

    def bound(admissions: Admissions) -> Counter[Caller]:
        shares = Counter({who: LIMIT for who in admissions if who not in exact_for})
        return _less_in_flight(exact(admissions) - shares, in_flight, exact_for)

    return bound


def what_was_left_per_worker(began: float) -> Bound:
    """From `began`, each worker may admit what was left. The file itself stays exact."""

    def over(admitted: list[Answer]) -> int:
        before = [answer for answer in admitted if answer.received < began]
        after = [answer for answer in admitted if answer.received >= began]
        by_workers = sum(
            _over(before + [answer for answer in after if answer.worker == worker])
            for worker in {answer.worker for answer in after}
        )
        return max(by_workers, _over([answer for answer in admitted if not answer.degraded]))

    return _each(over)


def one_fresh_budget(removed_at: float) -> Bound:
    """One budget more in all, and only one in use once every worker has had time to notice."""
    noticed_by = removed_at + _NOTICING_SECONDS

    def over(admitted: list[Answer]) -> int:
        before = [answer for answer in admitted if answer.received < removed_at]
        after = [answer for answer in admitted if answer.sent > noticed_by]
        return max(_over(admitted) - LIMIT, _over(before) + _over(after))

    return _each(over)
