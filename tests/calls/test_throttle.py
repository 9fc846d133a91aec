"""`@limiter.throttle` on each kind of function."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import subprocess
import sys

import pytest

from asgi_ratelimit import ConfigError, RateLimitExceeded, add_cost, set_cost
from tests.support.pages import ROOT

TOKENS = {"rate": "1000/day", "unit": "tokens"}
POLICY = {"limits": {"llm": [{"concurrent": 1}, TOKENS], "other": TOKENS, "rows": "10/day"}}


@pytest.fixture
def limiter(make):
    return make(POLICY)


@pytest.fixture
def throttle(limiter):
    return limiter.throttle("llm", tokens=100, timeout=0)


def spent(limiter, name="llm", key="all"):
    decision = limiter.peek(name, key)
    return decision.limit - decision.remaining


def is_free(limiter):
    try:
        with limiter.hold("llm", "all", tokens=0, timeout=0):
            return True
    except RateLimitExceeded:
        return False


async def test_functions_and_coroutines(limiter, throttle):
    @throttle
    def plain(tokens):
        set_cost(tokens=tokens)
        return is_free(limiter)

    @throttle
    async def coroutine(tokens):
        await asyncio.sleep(0)
        return plain.__wrapped__(tokens)

    assert [plain(3), await coroutine(tokens=4), is_free(limiter)] == [False, False, True]
    assert spent(limiter) == 7


def test_the_key_and_the_amounts_may_come_from_the_arguments(limiter):
    @limiter.throttle("rows", lambda user, rows: user, lambda user, rows: len(rows), timeout=0)
    @limiter.throttle("other", tokens=lambda user, rows: 10 * len(rows))
    def save(user, rows):
        return rows

    assert [save("ann", "abcdef"), save("bob", rows="ab")] == ["abcdef", "ab"]
    with pytest.raises(RateLimitExceeded):
        save("ann", "abcde")
    assert [spent(limiter, "rows", "ann"), spent(limiter, "rows", "bob")] == [6, 2]
    assert spent(limiter, "other") == 80


def test_methods_with_the_decorators_in_either_order(limiter):
    throttle = limiter.throttle("rows", cost=lambda *arguments: len(arguments))

    class Report:
        method = throttle(lambda self, x: (type(self), x))
        above_class = throttle(classmethod(lambda cls, x: (cls, x)))
        below_class = classmethod(throttle(lambda cls, x: (cls, x)))
        above_static = throttle(staticmethod(lambda x: (Report, x)))
        below_static = staticmethod(throttle(lambda x: (Report, x)))

    names = [name for name in vars(Report) if name[0] != "_"]
    assert [getattr(Report(), name)(1) for name in names] == [(Report, 1)] * 5
    assert spent(limiter, "rows") == 8


def test_the_signature_and_the_kind_are_kept(throttle):
    def plain(a: int, *, b: str = "") -> int:
        """Words."""

    async def coroutine(a): ...

    def generator(a):
        yield

    async def stream(a):
        yield

    def facts(f):
        kinds = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        return f.__qualname__, f.__doc__, inspect.getfullargspec(f), [kind(f) for kind in kinds]

    for function in (plain, coroutine, generator, stream):
        assert facts(throttle(function)) == facts(function)


TYPED = """
from asgi_ratelimit import Limiter

limiter = Limiter("1/s")

class Report:
    @limiter.throttle("default", key=lambda self, rows: "ann")
    async def save(self, rows: int) -> str:
        return ""

async def main() -> int:
    return await Report().save(rows="many")
"""


def test_the_types_are_kept():
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", TYPED]
    errors = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert 'Argument "rows" to "save" of "Report" has incompatible type "str"' in errors
    assert 'got "str", expected "int"' in errors
    assert "Found 2 errors" in errors


def test_a_generator_holds_from_its_first_step_to_its_end(limiter, throttle):
    @throttle
    def echo():
        set_cost(tokens=0)
        try:
            add_cost(tokens=(yield "ready"))
            yield "sent"
        except KeyError:
            add_cost(tokens=1)
            yield "caught"
        return "done"

    generator = echo()
    assert is_free(limiter)
    elsewhere = lambda step, *given: contextvars.copy_context().run(step, *given)  # noqa: E731
    assert next(generator) == "ready"
    set_cost(tokens=900)  # the consumer's, so not the generator's
    assert elsewhere(generator.send, 5) == "sent"
    assert elsewhere(generator.throw, KeyError()) == "caught"
    assert not is_free(limiter)
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    assert (spent(limiter), is_free(limiter)) == (6, True)


def test_a_hold_inside_a_throttled_generator_lasts_across_its_steps(limiter, throttle):
    @throttle
    def words():
        with limiter.hold("other", "all", tokens=100):
            yield
            set_cost(tokens=2)
        set_cost(tokens=3)

    generator = words()
    for _ in range(2):
        contextvars.copy_context().run(next, generator, None)
    assert [spent(limiter, "other"), spent(limiter)] == [2, 3]


def test_an_abandoned_generator_settles(limiter, throttle):
    @throttle
    def words():
        try:
            yield from "abc"
        finally:
            set_cost(tokens=1)

    next(words())
    assert (spent(limiter), is_free(limiter)) == (1, True)


@pytest.mark.parametrize("ending", ["exhausted", "closed", "abandoned", "thrown into", "cancelled"])
async def test_an_async_generator_settles_however_it_ends(limiter, throttle, ending):
    @throttle
    async def words():
        set_cost(tokens=0)
        try:
            add_cost(tokens=(yield))
            yield
            await asyncio.sleep(60 if ending == "cancelled" else 0)
        finally:
            await asyncio.sleep(0)
            add_cost(tokens=1)

    stream = words()
    await anext(stream)
    set_cost(tokens=900)
    await asyncio.ensure_future(stream.asend(5))  # in another task
    assert not is_free(limiter)
    if ending == "exhausted":
        assert await anext(stream, "end") == "end"
    elif ending == "closed":
        await stream.aclose()
    elif ending == "abandoned":
        del stream
        for _ in range(10):
            await asyncio.sleep(0)
    else:
        with pytest.raises(TimeoutError):
            step = anext(stream) if ending == "cancelled" else stream.athrow(TimeoutError())
            await asyncio.wait_for(step, 0.01 if ending == "cancelled" else None)
    assert (spent(limiter), is_free(limiter)) == (6, True)


async def async_key():
    return "ann"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda limiter: limiter.throttle("rowz"), "did you mean 'rows'"),
        (lambda limiter: limiter.throttle(len), "needs a name"),
        (lambda limiter: limiter.throttle("llm", tokns=len), "tokns"),
        (lambda limiter: limiter.throttle("rows", async_key), "key must be a plain def"),
        (lambda limiter: limiter.throttle("rows")(dict), "takes a function"),
        (lambda limiter: limiter.throttle("rows")(property(len)), "directly above the def"),
    ],
)
def test_a_mistake_fails_where_the_function_is_defined(limiter, mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake(limiter)


def test_a_key_or_an_amount_gets_the_arguments_that_it_names(limiter):
    class Account:
        id = "ann"

        @limiter.throttle("rows", lambda self: self.id, lambda rows: rows)
        @limiter.throttle("other", lambda: "bob", tokens=lambda longest, text: len(text) + longest)
        def ask(self, text, /, rows=1, *, longest=100):
            return text

    assert [Account().ask("ab"), Account().ask("abc", rows=2, longest=10)] == ["ab", "abc"]
    assert [spent(limiter, "rows", "ann"), spent(limiter, "other", "bob")] == [3, 115]


def test_names_are_not_matched_through_a_decorator_that_moves_the_arguments(limiter):
    def save(session, user):
        return user

    with_session = functools.wraps(save)(lambda *args: save("session", *args))
    assert limiter.throttle("rows", lambda user: user)(with_session)("ann") == "ann"
    assert spent(limiter, "rows", "ann") == 1


def passing_on(function):
    return functools.wraps(function)(lambda: function())


async def a_coroutine():
    return "done"


def a_generator():
    yield "done"


async def an_async_generator():
    yield "done"


@pytest.mark.parametrize(
    "function",
    [
        lambda: a_coroutine(),
        passing_on(a_coroutine),
        passing_on(a_generator),
        passing_on(an_async_generator),
        contextlib.contextmanager(a_generator),
        contextlib.asynccontextmanager(an_async_generator),
    ],
)
def test_work_that_would_run_after_the_hold_is_an_error(limiter, throttle, function):
    with pytest.raises(ConfigError, match="returns before its work is done"):
        throttle(function)()
    assert is_free(limiter)


def test_a_decorator_may_run_a_coroutine_or_a_generator_to_its_end(throttle):
    assert throttle(functools.wraps(a_coroutine)(lambda: asyncio.run(a_coroutine())))() == "done"
    assert throttle(functools.wraps(a_generator)(lambda: list(a_generator())))() == ["done"]


@pytest.mark.parametrize("kind", ["function", "generator", "async generator"])
@pytest.mark.parametrize(("ending", "billed"), [("returns", 100), ("raises", 0)])
async def test_a_quota_bills_the_estimate_unless_the_work_raises(make, kind, ending, billed):
    limiter = make({"limits": {"llm": {"quota": "1000/month", "unit": "tokens"}}})
    throttle = limiter.throttle("llm", tokens=100)

    def work():
        if ending == "raises":
            raise OSError("the provider is down")

    def steps():
        yield
        work()

    async def async_steps():
        yield
        work()

    with pytest.raises(OSError, match="down") if ending == "raises" else contextlib.nullcontext():
        if kind == "function":
            throttle(work)()
        elif kind == "generator":
            list(throttle(steps)())
        else:
            [step async for step in throttle(async_steps)()]
    assert spent(limiter) == billed
