"""Workers of the first release, taken from git, and of this one hold one limit between them."""

import contextlib
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.pages import ROOT

FIRST_RELEASE = "45efd15"
ALGORITHMS = ["gcra", "token_bucket", "leaky_bucket", "sliding_window"]
PLANS = {name: {"rate": "60/100 days", "algorithm": name} for name in ALGORITHMS}
PLANS["several"] = ["60/100 days", {"rate": "90/200 days", "per": "all"}]

WORKER = """
import json, sys
import asgi_ratelimit

policy = json.loads(sys.argv[1])
limiter = asgi_ratelimit.Limiter(policy)
print(json.dumps(asgi_ratelimit.__file__), flush=True)
for line in sys.stdin:
    decisions = [(x, limiter.check(x, "ann")) for _ in range(int(line)) for x in policy["plans"]]
    assert not any(decision.degraded for _, decision in decisions)
    print(json.dumps([plan for plan, decision in decisions if decision]), flush=True)
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    try:
        export = ["git", "archive", FIRST_RELEASE, "asgi_ratelimit"]
        archive = subprocess.run(export, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs git, and a clone with the first release in its history")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    return folder


class Worker(subprocess.Popen):
    def __init__(self, source, policy):
        super().__init__(
            [sys.executable, "-c", WORKER, json.dumps(policy)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=source,
            env=os.environ | {"PYTHONPATH": str(source)},
        )

    def ask(self, count):
        print(count, file=self.stdin, flush=True)

    def answer(self):
        return json.loads(self.stdout.readline())


@pytest.mark.parametrize("store", ["file", "redis"], indirect=True)
def test_old_and_new_workers_hold_one_limit(store, first_release):
    policy = {"plans": PLANS, "default_plan": "gcra", "store_timeout": "10s"}
    policy |= {"store": store.url, "prefix": store.prefix}
    admitted = Counter()
    with contextlib.ExitStack() as stack:
        old, new = (stack.enter_context(Worker(x, policy)) for x in (first_release, ROOT))
        assert old.answer().startswith(str(first_release))
        assert not new.answer().startswith(str(first_release))
        for worker in [old, new] * 3:  # in turn, so that each reads what the other wrote
            worker.ask(2)
            admitted.update(worker.answer())
        assert admitted == dict.fromkeys(PLANS, 12)
        for worker in (old, new):  # and at once, so that they contend for the store
            worker.ask(60)
        admitted.update(old.answer() + new.answer())
    assert admitted == dict.fromkeys(PLANS, 60)
