"""Paying customers on several hosts, through every fault at once, against the client's ledger."""

import contextlib
import itertools
import os
import random
import signal
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from asgi_ratelimit import Caller as Customer
from asgi_ratelimit import Limiter, StoreUnavailable
from tests.support.fleets import BackedUpPostgres, SavingRedis
from tests.support.postgres_server import PostgresServer
from tests.support.proxy import Proxy

from ..client import Answer, Caller
from ..plans import MOST_TOKENS, PAID_PLANS, TOP_UP
from ..proof import Unproven, require, wait_until
from ..trial import MOST_IN_FLIGHT, Trial

_HOSTS = 3
_CONNECTIONS = 4
_CALLS_IN_A_BURST = 60


def on_redis(trial: Trial) -> None:
    _Billing(trial, trial.stack.enter_context(SavingRedis())).play()


def on_postgres(trial: Trial) -> None:
    _Billing(trial, BackedUpPostgres(trial.stack.enter_context(PostgresServer()))).play()


class _Billing:
    def __init__(self, trial: Trial, server: SavingRedis | BackedUpPostgres) -> None:
        self._trial, self._server = trial, server
        self._links = [trial.stack.enter_context(Proxy(server)) for _ in range(_HOSTS)]
        self._random = random.Random(0)
        self._customers = [f"customer-{n}" for n in range(2 * trial.scale.callers_of_a_kind)]
        self._ids = itertools.count()
        self._served: Counter[str] = Counter()
        # Of calls that got no answer, and so may or may not have been served.
        self._unanswered: Counter[str] = Counter()
        self._granted: Counter[str] = Counter()
        self._unconfirmed: list[tuple[str, str]] = []

    def play(self) -> None:
        trial, server = self._trial, self._server
        urls = [server.url.replace(server.address, link.address) for link in self._links]
        trial.serve_hosts(urls, 1, SOAK_BILLING="1")
        trial.stream.stop()  # a store that loses data refills rates, which is another scenario
        trial.bound = lambda admissions: Counter()
        self._burst(lambda: None)
        self._check(most_unbilled=0)
        faults = [self._lose_replies, self._delay, self._cut, self._kill]
        faults += [self._restart_whole, server.go_back, self._restart_empty]
        for fault in faults * trial.scale.rounds:
            self._burst(fault)
            for link in self._links:
                link.restore()
                link.delay = 0
            trial.wait_for_every_worker()
        struck = len(faults) * trial.scale.rounds * _HOSTS * _CONNECTIONS
        unbilled = self._check(most_unbilled=struck * MOST_TOKENS)
        trial.evidence = (
            f"{self._served.total():,} tokens served, {unbilled:,} unbilled; "
            f"{self._granted.total() // TOP_UP} top-ups kept"
        )

    def _burst(self, fault: Callable[[], None]) -> None:
        """The fault strikes amid the calls, and a snapshot before it is soon out of date."""
        self._server.save()
        calls = [self._next_call() for _ in range(_CALLS_IN_A_BURST)]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            answers = [pool.submit(self._ask, *call) for call in calls]
            answers[len(answers) // 3].result()
            fault()
        for (customer, path), answer in zip(calls, answers, strict=True):
            self._enter(customer, path, answer.result())

    def _next_call(self) -> tuple[str, str]:
        kinds, weights = ("complete", "fail", "grant", "reset"), (30, 5, 2, 1)
        [kind] = self._random.choices(kinds, weights)
        number = next(self._ids) if kind == "grant" else self._random.randint(1, MOST_TOKENS)
        return self._random.choice(self._customers), f"/billing/{kind}/{number}"

    def _ask(self, customer: str, path: str) -> Answer:
        return self._trial.client.ask_aside(path, Caller("paid", customer))

    def _enter(self, customer: str, path: str, answer: Answer) -> None:
        _, _, kind, number = path.split("/")
        if kind == "grant" and answer.body == b"done":
            self._granted[customer] += TOP_UP
        elif kind == "grant":
            self._unconfirmed.append((customer, path))
        elif kind == "complete" and answer.body == b"done":
            self._served[customer] += int(number)
        elif kind == "complete" and answer.status is None:
            self._unanswered[customer] += int(number)

    def _lose_replies(self) -> None:
        for link in self._links:
            link.lose_reply_to(after=self._random.randrange(4))

    def _delay(self) -> None:
        self._random.choice(self._links).delay = 0.4

    def _cut(self) -> None:
        self._random.choice(self._links).cut()

    def _kill(self) -> None:
        self._trial.may_cut_off += MOST_IN_FLIGHT
        os.kill(self._random.choice(self._trial.worker_pids()), signal.SIGKILL)

    def _restart_whole(self) -> None:
        self._server.save()
        self._server.go_back()

    def _restart_empty(self) -> None:
        """No host may see the server between the two. To empty a running one is no fault but an
        operator's order, and a host that sees that forgets its copy too."""
        for link in self._links:
            link.cut()
        self._server.empty()
        self._server.go_back()
        for link in self._links:
            link.restore()

    def _check(self, most_unbilled: int) -> int:
        """Once every host has handed over what it has. Returns what was left unbilled."""
        while self._unconfirmed:  # as a webhook would, with the same id
            call = self._unconfirmed.pop()
            self._enter(*call, self._ask(*call))
        found: list[int] = []

        def holds() -> bool:
            with contextlib.suppress(Unproven, StoreUnavailable):
                found.append(self._audit(most_unbilled))
            return bool(found)

        with contextlib.suppress(Unproven):
            wait_until(holds, "the bill to be right")
        return found[0] if found else self._audit(most_unbilled)

    def _audit(self, most_unbilled: int) -> int:
        unbilled = 0
        policy = {"plans": PAID_PLANS, "store_timeout": "5s"}
        for name in self._customers:
            with contextlib.closing(Limiter(policy, store=self._server.url)) as books:
                history = books.history(customer := Customer(name, "paid"))
                [usage] = books.usage(customer)
            billed = sum(day.included + day.granted + day.overage for day in history)
            served = self._served[name]
            require(billed <= served + self._unanswered[name], f"{name}: {billed} for {served}")
            credit = usage.credit + sum(day.granted for day in history)
            require(credit == self._granted[name], f"{name}: {credit} of {self._granted[name]}")
            if usage.used * 2 >= usage.limit:
                self._ask(name, "/billing/complete/0")  # restored usage alerts at the next charge
                require(f"alert for {name}\n" in self._trial.output(), f"{name}: no alert")
            unbilled += max(0, served - billed)
        require(unbilled <= most_unbilled, f"{unbilled} tokens were left unbilled")
        return unbilled
