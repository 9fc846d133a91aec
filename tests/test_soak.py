"""The short soak, and proof that its ledger can fail. Nothing here is about speed."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak import bounds
from benchmarks.soak.catalogue import SCENARIOS
from benchmarks.soak.client import Answer, Caller
from benchmarks.soak.plans import LIMIT, PERIOD
from tests.support.postgres_server import require_postgres
from tests.support.redis_servers import require_redis

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")

ALICE, BOB = Caller("gcra", "alice"), Caller("sliding_window", "bob")


def soak(scenario):
    """The finished process, and the scenario's row of the table by column."""
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", "--short", scenario],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    lines = [line.strip("| ").split(" | ") for line in finished.stdout.splitlines()]
    assert len(lines) == 3, finished.stderr
    return finished, dict(zip(lines[0], lines[2], strict=True))


@pytest.mark.parametrize("name", [name for name, each in SCENARIOS.items() if each.short_server])
def test_a_fault_gives_no_500_and_no_admission_over_the_bound(name):
    if name.startswith("redis"):
        require_redis()
    if name.startswith("postgres"):
        require_postgres()
    finished, row = soak(name)
    assert (row["500s"], row["Over the bound"], finished.returncode) == ("0", "0", 0), (
        finished.stderr
    )


def test_workers_that_share_nothing_fail_the_soak():
    finished, row = soak("unshared-control")
    assert row["Over the bound"] != "0"
    assert finished.returncode == 1


def admitted(caller, count, at, worker=1, degraded=False):
    return [Answer(caller, at, at, 200, worker, degraded)] * count


def over(bound, ledger):
    return bound(bounds.admissions_in(ledger)).total()


@pytest.mark.parametrize(("caller", "refill"), [(ALICE, LIMIT // 2), (BOB, 0)])
def test_the_exact_bound_allows_only_the_algorithms_refill(caller, refill):
    ledger = admitted(caller, LIMIT, 0) + admitted(caller, refill + 1, PERIOD / 2)
    assert over(bounds.exact, ledger) == 1


def test_requests_in_flight_are_allowed_for_once_and_never_to_the_exhausted():
    ledger = admitted(ALICE, LIMIT + 3, 0) + admitted(BOB, LIMIT + 2, 0)
    assert over(bounds.plus_in_flight(4, exhausted=[]), ledger) == 1
    assert over(bounds.plus_in_flight(4, exhausted=[BOB]), ledger) == 2


def test_hosts_shares_allow_one_limit_more_but_not_where_they_knew_the_figure():
    ledger = admitted(ALICE, 2 * LIMIT + 3, 0) + admitted(BOB, LIMIT + 4, 0)
    assert over(bounds.plus_each_hosts_share(2, exact_for=[]), ledger) == 1
    assert over(bounds.plus_each_hosts_share(9, exact_for=[BOB]), ledger) == 4


def test_each_worker_may_admit_only_what_was_left():
    bound = bounds.what_was_left_per_worker(began=1)
    before = admitted(ALICE, LIMIT - 2, 0)
    for degraded, too_many in ((True, 1), (False, 3)):
        during = admitted(ALICE, 2, 2, 1, degraded) + admitted(ALICE, 3, 2, 2, degraded)
        assert over(bound, before + during) == too_many


def test_a_new_folder_gives_one_fresh_budget_and_no_more():
    bound = bounds.one_fresh_budget(removed_at=1)
    assert over(bound, admitted(ALICE, LIMIT, 0) + admitted(ALICE, LIMIT + 1, 1.1)) == 1
    assert over(bound, admitted(ALICE, LIMIT + 1, 2)) == 1
