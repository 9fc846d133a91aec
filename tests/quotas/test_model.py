"""Seeded runs of customers, hosts and faults, held to a ledger of the test's own.

With no fault, on every store, the bill equals the ledger: by day, and by what it was drawn on.

With faults, on real Redis and PostgreSQL, the fleet is *settled* once every host has reached the
store and done its background work. Then, for each customer:

1. The history sums to no more than was served, and to no less than that minus the calls that were
   in flight at a fault.
2. Every confirmed top-up is there, once.
3. Every alert that is due has fired. After a killed worker, a data loss, an expiry or a change of
   plan, that takes a charge.
4. A closed day is as it was, so a provider that counts each once gets no more than was served.
5. A restart that keeps everything changes nothing.

Until then a refund may be missing, so the bill may be higher by the refunds that a host has yet to
send or, after a data loss, to restore. It is never higher than that.

MODEL_SEEDS=100:200 runs other seeds. A failure shows the steps that led to it.
"""

import asyncio
import contextlib
import contextvars
import os
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from math import inf
from wsgiref.util import setup_testing_defaults

import pytest

from asgi_ratelimit import Caller, RateLimitExceeded, StoreUnavailable, WSGIRateLimitMiddleware
from tests.quotas.ledger import DAY, FREE, METERED, PREPAID, PRO, WEEK, Account
from tests.support.fleets import BackedUpPostgres, Fleet, SavingRedis
from tests.support.stores import lua_on, on_the_fake_clock, postgres_on
from tests.support.waiting import eventually

SEEDS = range(*map(int, os.environ.get("MODEL_SEEDS", "0:4").split(":")))
STEPS = 150
SHARES = (0.5, 0.9)
REQUEST_COST = 7
MONDAY = datetime(2023, 11, 13, tzinfo=UTC)
ANCHOR = datetime(2023, 11, 9, 6, tzinfo=UTC)
KINDS = ("included", "granted", "overage")


def policy(is_anchored):
    def quota(plan):
        overage = "unlimited" if plan.overage == inf else plan.overage
        terms = {"overage": overage, "rollover": plan.rollover, "alert_at": ["50%", "90%"]}
        anchor = {"anchor": "caller.since"} if is_anchored else {}
        return {"quota": f"{plan.allowance}/week", **terms, **anchor}

    return {
        "plans": {plan.name: quota(plan) for plan in (FREE, PREPAID, PRO, METERED)},
        "default_plan": "free",
        "routes": [{"match": "/", "cost": REQUEST_COST}],
    }


@dataclass
class Customer:
    id: str
    plans: tuple
    # How long their grants may last, in seconds. None is until the period ends.
    lifetimes: tuple
    account: Account = None
    # Whether the ledger knows what each amount was drawn on, and not only the sum.
    is_exact: bool = False
    served: int = 0
    # What faults may have left unbilled.
    doubt: int = 0
    # All that was ever given back, and how much of it the store may lack at present.
    refunded: int = 0
    unsettled: int = 0
    # By id: the amount, of those that have not ended with their period.
    confirmed: dict = field(default_factory=dict)
    unconfirmed: dict = field(default_factory=dict)
    alerts: set = field(default_factory=set)
    may_await_a_charge: bool = False
    closed_days: dict = field(default_factory=dict)

    @property
    def caller(self):
        return Caller(self.id, self.account.plan.name, {"since": ANCHOR})

    def bill(self, amount):
        self.served += amount
        if amount >= 0:
            self.account.spend(amount)
        else:
            self.account.give_back(-amount)
            self.may_lack_refund(-amount)

    def may_lack_refund(self, amount):
        self.refunded += amount
        self.unsettled += amount


@dataclass
class Worker:
    host: object
    # Whether a fault may have struck since the fleet was last settled, and whether the worker is
    # known to have found that its store is away.
    is_shaken: bool = False
    is_cut: bool = False
    has_noticed: bool = False
    # For each piece of work under way, what ends it.
    running: list = field(default_factory=list)

    @property
    def limiter(self):
        return self.host.limiter


def endpoint(environ, start_response):
    start_response(environ["test.status"](), [])
    yield b""


def total(spends):
    return sum(getattr(spend, kind) for spend in spends for kind in KINDS)


class Run(contextlib.ExitStack):
    """Customers and their work, with no fault."""

    def __init__(self, seed, clock, tick):
        super().__init__()
        self.random, self.clock, self.tick = random.Random(seed), clock, tick
        self.policy = policy(is_anchored=seed % 2)
        self.hooks = {"on_threshold": self.note_alert, "identify": lambda x: x.raw["test.caller"]}
        self.workers, self.steps, self.on_error = [], [], "fallback"
        self.is_settled = self.is_whole = True
        self.loop = self.enter_context(asyncio.Runner())
        any_plan, any_lifetime = (FREE, PREPAID, PRO, METERED), (None, 5000, 3 * DAY, inf)
        self.customers = [
            Customer("exact", any_plan, any_lifetime, is_exact=True),
            Customer("anything", any_plan, any_lifetime),
            Customer("credit", (PREPAID, FREE, METERED), (inf,)),
            Customer("top-ups", (FREE, METERED), (None,)),
        ]
        first_period = (ANCHOR if seed % 2 else MONDAY).timestamp()
        for customer in self.customers:
            customer.account = Account(customer.plans[0], first_period, clock())
        self.weights = {
            self.check: 16,
            self.request: 8,
            self.hold: 8,
            self.finish: 12,
            self.cancel: 2,
            self.grant: 6,
            self.correct: 4,
            self.reset: 1,
            self.change_plan: 2,
            self.look: 4,
            self.background: 4,
            self.wait: 5,
            self.audit: 3,
        }

    def play(self):
        try:
            for customer in self.customers:
                self.change_plan(self.workers[0], customer)
            for _ in range(STEPS):
                [step] = self.random.choices([*self.weights], [*self.weights.values()])
                number, customer = self.random.randrange(3), self.random.choice(self.customers)
                self.steps.append(f"{step.__name__}: host {number}, {customer.id}")
                self.advance(0.001)
                step(self.workers[number], customer)
            self.finish_all()
            self.settle()
            self.advance(DAY)
            self.settle()
            for customer in self.customers:
                assert total(customer.closed_days.values()) <= customer.served, customer.id
        except AssertionError as error:
            error.add_note("\n".join(self.steps))
            raise

    def pick(self, *choices):
        chosen = self.random.choice(choices)
        self.steps.append(f"    {chosen}")
        return chosen

    def advance(self, seconds):
        self.clock.advance(seconds)
        for customer in self.customers:
            period = customer.account.period_start
            customer.account.move_to(self.clock())
            if customer.account.period_start != period:
                customer.alerts.clear()
                if None in customer.lifetimes:
                    customer.confirmed, customer.unconfirmed = {}, {}

    def note_alert(self, caller, usage, share):
        next(x for x in self.customers if x.id == caller.id).alerts.add(share)

    def in_flight(self, worker, customer, amount):
        """A call that a fault may have struck."""
        if worker.is_shaken and not worker.has_noticed:
            customer.doubt += amount
            customer.may_lack_refund(amount)

    def admit(self, worker, customer, amount, is_allowed):
        self.in_flight(worker, customer, amount)
        if self.on_error == "allow" and worker.is_shaken:  # nothing is counted in an outage
            customer.doubt += amount
        if is_allowed:
            customer.bill(amount)

    # What customers and the app do

    def check(self, worker, customer):
        amount, caller = self.pick(1, 5, 20, 60), customer.caller
        decision = worker.limiter.check(caller.plan, caller, amount)
        self.steps.append(f"    allowed {decision.allowed}, degraded {decision.degraded}")
        if customer.is_exact and not any(x.running for x in self.workers):
            assert decision.allowed == (amount <= customer.account.room)
        self.admit(worker, customer, amount, decision.allowed)
        worker.has_noticed = worker.is_cut and decision.degraded

    def request(self, worker, customer):
        """It is charged at once, and refunded if it ends in a 500."""
        fails = self.pick("served", "fails") == "fails"
        if customer.is_exact and not customer.account.has_spent_in_order:
            fails = False
        environ = {"test.caller": customer.caller, "REMOTE_ADDR": "192.0.2.1"}
        environ["test.status"] = lambda: "500 Error" if fails else "200 OK"
        setup_testing_defaults(environ)
        statuses, context = [], contextvars.Context()
        app = WSGIRateLimitMiddleware(endpoint, limiter=worker.limiter)
        body = context.run(app, environ, lambda status, *_: statuses.append(status))
        self.admit(worker, customer, REQUEST_COST, is_allowed=not statuses)

        def end():
            context.run(list, body)
            context.run(body.close)
            if fails:
                self.in_flight(worker, customer, REQUEST_COST)
                customer.bill(-REQUEST_COST)

        if not statuses and customer.is_exact:
            end()
        elif not statuses:
            worker.running.append(end)

    def hold(self, worker, customer):
        """It reserves, may report a part of its cost, and is settled at more or less."""
        caller, context = customer.caller, contextvars.Context()
        estimate, cost = self.pick(10, 40), self.pick(0, 3, 30, 90)
        hold = worker.limiter.hold(caller.plan, caller, estimate, timeout=0)
        try:
            held = context.run(hold.__enter__)
        except RateLimitExceeded:
            return
        so_far = 0 if customer.is_exact else self.pick(0, 15)
        if so_far:
            held.set_cost(0)
            held.add_cost(so_far)
            self.in_flight(worker, customer, so_far)
            customer.bill(so_far)
            self.tick()

        def end():
            held.set_cost(cost)
            context.run(hold.__exit__, None, None, None)
            self.in_flight(worker, customer, abs(cost - so_far))
            customer.bill(cost - so_far)
            customer.may_await_a_charge |= caller.plan != customer.caller.plan

        worker.running.append(end)

    def finish(self, worker, _):
        if worker.running:
            worker.running.pop(self.pick(*range(len(worker.running))))()

    def finish_all(self):
        for worker in self.workers:
            while worker.running:
                self.finish(worker, None)

    def cancel(self, worker, customer):
        caller, turns = customer.caller, self.pick(1, 2, 4)
        if customer.is_exact and not customer.account.has_spent_in_order:
            return

        async def call_and_cancel():
            call = asyncio.create_task(worker.limiter.acheck(caller.plan, caller, 9))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)
            return not call.cancelled() and call.result().allowed

        self.admit(worker, customer, 9, self.loop.run(call_and_cancel()))
        self.in_flight(worker, customer, 9)
        customer.may_lack_refund(9)

    def grant(self, worker, customer):
        """Sometimes it is an earlier one again, as when a webhook is retried."""
        sent = {**customer.confirmed, **customer.unconfirmed}
        id = self.pick(*[f"order-{len(self.steps)}"] * 3, *[*sent][-1:])
        self.top_up(worker, customer, id, sent.get(id) or self.pick(10, 70))

    def top_up(self, worker, customer, id, amount):
        caller, lasts = customer.caller, self.pick(*customer.lifetimes)
        expires = "never" if lasts == inf else lasts and timedelta(seconds=lasts)
        try:
            worker.limiter.grant(caller.plan, caller, amount, id=id, expires=expires)
        except StoreUnavailable:
            assert worker.is_shaken
            customer.unconfirmed[id] = amount
        else:
            if id not in customer.confirmed:
                customer.account.grant(amount, lasts)
            customer.confirmed[id] = amount

    def correct(self, worker, customer):
        caller, amount = customer.caller, self.pick(-40, -4, 8, 120)
        if amount < 0:  # it takes off no more than is there
            if not self.is_settled or worker.is_shaken:
                return
            self.finish_all()  # or it might take off what is refunded later
            amount = -min(-amount, worker.limiter.usage(caller)[0].used)
        try:
            for _ in range(2):
                worker.limiter.adjust(caller.plan, caller, amount, id=f"fix-{len(self.steps)}")
        except StoreUnavailable:
            assert worker.is_shaken
            customer.doubt += amount
        customer.bill(amount)
        customer.may_await_a_charge |= worker.is_shaken

    def reset(self, worker, customer):
        with contextlib.suppress(StoreUnavailable):
            earlier = set(customer.alerts)
            worker.limiter.reset(customer.caller.plan, customer.caller)
            customer.account.reset()
            customer.alerts -= earlier

    def change_plan(self, worker, customer):
        """It comes with a gift, so that the store learns of it at once."""
        if customer.is_exact:  # work is settled under the plan that admitted it
            self.finish_all()
        customer.account.plan = self.pick(*customer.plans)
        customer.may_await_a_charge = True
        self.top_up(worker, customer, f"gift-{len(self.steps)}", 1)

    def look(self, worker, customer):
        found = worker.limiter.usage(customer.caller)
        if customer.is_exact:
            account, [usage] = customer.account, found
            expected = account.used, account.credit, account.overage
            assert (usage.used, usage.credit, usage.overage) == expected

    def background(self, *_):
        self.tick()

    def wait(self, *_):
        seconds = self.pick(3, 11, 6000, DAY, DAY, 3 * DAY, WEEK, 5 * WEEK)
        if seconds > WEEK:  # a journal that has waited for a month may be dropped
            self.settle()
        self.advance(seconds)

    def audit(self, *_):
        self.settle()

    # What must hold

    def reader(self):
        return contextlib.nullcontext(self.workers[0].limiter)

    def settle(self):
        self.tick()
        for customer in self.customers:
            # A grant's expiry makes the quota smaller, which may make an alert due.
            if customer.may_await_a_charge or len(customer.lifetimes) > 1:
                self.workers[0].limiter.check(customer.caller.plan, customer.caller, 0)
            customer.unsettled, customer.may_await_a_charge = 0, False
        with self.reader() as reader:
            for customer in self.customers:
                self.verify(
                    customer, reader.history(customer.caller), *reader.usage(customer.caller)
                )

    def verify(self, customer, history, usage):
        self.steps.append(f"verify {customer.id}")
        assert customer.served - customer.doubt <= total(history) <= customer.served
        self.count_closed_days(customer, history)
        if customer.is_exact:
            found = {x.start.timestamp(): [getattr(x, kind) for kind in KINDS] for x in history}
            days = {x: [day[kind] for kind in KINDS] for x, day in customer.account.days.items()}
            assert found == {start: day for start, day in days.items() if any(day)}
        least = sum(customer.confirmed.values())
        most = sum((customer.unconfirmed | customer.confirmed).values())
        if customer.lifetimes == (inf,):
            assert least <= usage.credit + sum(x.granted for x in history) <= most
        elif customer.lifetimes == (None,):
            assert least <= usage.limit - customer.account.plan.allowance <= most
        due = {x for x in SHARES if usage.used and usage.used * 10 >= x * 10 * usage.limit}
        assert due <= customer.alerts

    def count_closed_days(self, customer, history):
        """As a billing provider would, once for each id."""
        closed = {x.id: x for x in history if x.closed}
        oldest = self.clock() - 399 * DAY
        for id, day in customer.closed_days.items():
            if day.start.timestamp() > oldest:
                assert [getattr(closed.get(id), x, 0) for x in KINDS] == [
                    getattr(day, x) for x in KINDS
                ]
        customer.closed_days = closed | customer.closed_days


class RunWithFaults(Run):
    def __init__(self, seed, clock, tick, server):
        super().__init__(seed, clock, tick)
        self.on_error = ("fallback", "deny", "fallback", "allow", "fallback")[seed % 5]
        # The work of killed workers, which the collector must not end.
        self.abandoned = []
        self.loses_data = seed % 4 != 3
        settings = {"on_store_error": self.on_error, "fallback_share": self.pick(1, 0.5)}
        self.fleet = self.enter_context(
            Fleet(server, self.policy | settings, clock=clock, **self.hooks)
        )
        # Only a short time-out can be waited for. Any of that worker's calls may then time out.
        self.workers = [Worker(self.fleet.host()), Worker(self.fleet.host())]
        self.impatient = Worker(self.fleet.host(store_timeout="150ms"), is_shaken=True)
        self.workers.append(self.impatient)
        self.customers[0].is_exact = False
        self.weights |= {self.cut: 2, self.lose: 5, self.mend: 6, self.kill: 2, self.save: 3}
        self.weights |= {self.delay: 0.5, self.restart: 3, self.spy: 2, self.restart_at_rest: 1}

    def shake(self, *workers):
        self.is_settled = False
        for worker in workers:
            worker.is_shaken = True

    def cut(self, worker, _):
        self.shake(worker)
        worker.host.link.cut()
        worker.is_cut = True

    def lose(self, worker, customer):
        self.shake(worker)
        link, is_reply = worker.host.link, self.pick("reply", "reply", "request") == "reply"
        (link.lose_reply_to if is_reply else link.lose_request)(after=self.pick(0, 0, 1, 2))
        self.random.choice([self.check, self.request, self.finish, self.grant])(worker, customer)

    def delay(self, _, customer):
        self.shake(worker := self.impatient)
        worker.host.link.delay = 0.2
        self.check(worker, customer)
        worker.host.link.delay = 0

    def mend(self, worker, _):
        worker.host.link.restore()
        worker.is_cut = worker.has_noticed = False
        if self.pick("at once", "later") == "at once":
            self.reconnect(worker)

    def reconnect(self, worker):
        def is_back():
            if not worker.limiter.peek("free", Caller("probe", "free", {"since": ANCHOR})).degraded:
                return True
            return self.tick()

        eventually(is_back)

    def kill(self, worker, _):
        self.shake(worker)
        worker.host.kill()
        self.abandoned += worker.running
        worker.running, worker.has_noticed = [], False
        for customer in self.customers:
            customer.may_await_a_charge = True

    def save(self, *_):
        self.fleet.server.save()

    def restart(self, *_):
        self.shake(*self.workers)
        losses = ("a snapshot", "nothing") if self.loses_data else ()
        keeping = self.pick("everything", *losses)
        self.fleet.restart(keeping)
        if keeping in losses:
            self.is_whole = False
            for customer in self.customers:
                customer.may_await_a_charge = True

    def restart_at_rest(self, *_):
        def state():
            with self.reader() as reader:
                callers = [customer.caller for customer in self.customers]
                usages = [usage for caller in callers for usage in reader.usage(caller)]
                figures = [(x.limit, x.used, x.credit, x.overage) for x in usages]
                return figures, [reader.history(caller) for caller in callers]

        self.settle()
        before = state()
        self.shake(*self.workers)
        self.fleet.restart("everything")
        self.settle(pause=0)
        assert state() == before

    def spy(self, _, customer):
        """Read the bill while the fleet is not settled."""
        with self.reader() as reader:
            history = reader.history(customer.caller)
        missing = customer.unsettled if self.is_whole else customer.refunded
        assert total(history) <= customer.served + missing
        if not self.loses_data:
            self.count_closed_days(customer, history)

    def reader(self):
        return self.fleet.stranger()

    def settle(self, pause=11):
        self.steps.append("settle")
        for worker in self.workers:
            worker.host.link.restore()
        for _ in range(3):  # a journal, the changes behind it, and then the alerts
            for worker in self.workers:
                self.reconnect(worker)
            self.advance(pause + 0.001)  # until a dead worker's claim on an alert has lapsed
            self.tick()
        for worker in self.workers:
            worker.is_shaken = worker is self.impatient
            worker.is_cut = worker.has_noticed = False
        self.is_settled = self.is_whole = True
        super().settle()


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    """These are in real time, and only give other processes a turn."""
    monkeypatch.setattr("asgi_ratelimit.admission.alerts._PAUSE_SECONDS", 0)
    monkeypatch.setattr("asgi_ratelimit.stores.failover.layer._GRACE_SECONDS", 0)
    monkeypatch.setattr("asgi_ratelimit.stores.sql.postgres._PROBE_SECONDS", 0.01)


@dataclass
class OnlyALimiter:
    limiter: object


@on_the_fake_clock
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_with_no_fault_the_bill_equals_the_ledger(store, seed, clock, tick):
    with Run(seed, clock, tick) as run:
        count = 1 if store.kind == "memory" else 3
        limiters = [store.limiter(run.policy, **run.hooks) for _ in range(count)]
        run.workers = [Worker(OnlyALimiter(limiters[n % count])) for n in range(3)]
        run.play()


@pytest.fixture(params=["redis", "postgres"])
def server(request, clock):
    if request.param == "redis":
        with SavingRedis() as server, lua_on(clock):
            yield server
    else:
        with postgres_on(clock):
            yield BackedUpPostgres(request.getfixturevalue("shared_postgres"))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_overcharges_or_loses_a_top_up(server, seed, clock, tick):
    with RunWithFaults(seed, clock, tick, server) as run:
        run.play()
