"""`limiter.throttle`: a hold around each call of a function, a coroutine or a generator."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from functools import wraps
from typing import Any, Final, ParamSpec, TypeAlias, TypeVar

from ..core.errors import ConfigError
from ..core.units import COST, checked_amount
from ..engine.engine import Engine
from ..identity.hooks import is_async
from ..policy.names import check_name, checked_units
from ..runtime.io import ASYNCIO, BLOCKING, run_blocking
from .arguments import from_arguments
from .call import Call
from .hold import Hold, close_blocking, reserve
from .reporting import GeneratorContext

P = ParamSpec("P")
R = TypeVar("R")
_Function: TypeAlias = Callable[..., Any]
# Gives the limiter's call for the arguments of the function's.
_CallFor: TypeAlias = Callable[..., Call]

# What a decorator such as `contextmanager` returns for a generator that it has yet to run.
_RUNS_LATER: Final = (
    Generator,
    AsyncGenerator,
    AbstractContextManager,
    AbstractAsyncContextManager,
)
_UNIT_ADVICE: Final = "give @limiter.throttle {unit}=N, or a function of the call's arguments"
_ENDS_TOO_SOON: Final = (
    "@limiter.throttle: {} returns before its work is done, so the hold would end too soon; put "
    "the decorator directly above the async def or the generator, or put `with limiter.hold(...)` "
    "or `async with limiter.hold(...)` around the work"
)


class Throttle:
    def __init__(
        self,
        engine: Engine,
        name: str,
        key: Any,
        cost: Any,
        units: Mapping[str, Any],
        max_wait: int,
    ) -> None:
        if callable(name):
            raise ConfigError("@limiter.throttle needs a name, as in @limiter.throttle('exports')")
        check_name(engine.policy, name)
        checked_amount(0 if callable(cost) else cost, COST)
        checked_units({unit: 0 if callable(n) else n for unit, n in units.items()}, engine.policy)
        for argument, value in {"key": key, COST: cost, **units}.items():
            if callable(value) and is_async(value):
                raise ConfigError(f"@limiter.throttle: {argument} must be a plain def, not async")

        def calls_of(function: _Function) -> _CallFor:
            key_of, cost_of = from_arguments(key, function), from_arguments(cost, function)
            amounts_of = {unit: from_arguments(n, function) for unit, n in units.items()}

            def call_for(*args: Any, **kwargs: Any) -> Call:
                amounts = {unit: of(*args, **kwargs) for unit, of in amounts_of.items()}
                key, cost = key_of(*args, **kwargs), cost_of(*args, **kwargs)
                return Call(engine, name, key, cost, amounts, max_wait, _UNIT_ADVICE)

            return call_for

        self._calls_of = calls_of

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        throttled: Callable[P, R] = _throttled(function, self._calls_of)
        return throttled


def _throttled(function: Any, calls_of: Callable[[_Function], _CallFor]) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_throttled(function.__func__, calls_of))
    # A Celery task would lose its methods, and its worker would still run the bare function.
    if not callable(function) or inspect.isclass(function) or hasattr(function, "apply_async"):
        raise ConfigError(
            f"@limiter.throttle takes a function, not {function!r:.60}; put it directly above "
            "the def, below any other decorator"
        )
    if inspect.isasyncgenfunction(function):
        around = _around_async_generator
    elif inspect.isgeneratorfunction(function):
        around = _around_generator
    else:
        around = _around_coroutine if is_async(function) else _around_function
    wrapper: Any = wraps(function)(around(function, calls_of(function)))
    # Celery checks a task's arguments with `getfullargspec`, which does not follow `__wrapped__`.
    with suppress(ValueError, NameError):  # a built-in, or annotations that are not defined yet
        wrapper.__signature__ = inspect.signature(function)
    return wrapper


def _around_function(function: _Function, call_for: _CallFor) -> _Function:
    """Only its result shows whether a plain function does the work or leaves it for later."""
    inner = inspect.unwrap(function)
    wraps_generator = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with Hold(call_for(*args, **kwargs)):
            result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()  # or Python would also warn that it was never awaited
        elif not (wraps_generator and isinstance(result, _RUNS_LATER)):
            return result
        raise ConfigError(_ENDS_TOO_SOON.format(getattr(function, "__qualname__", "the function")))

    return wrapper


def _around_coroutine(function: _Function, call_for: _CallFor) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        async with Hold(call_for(*args, **kwargs)):
            return await function(*args, **kwargs)

    return wrapper


def _around_generator(function: _Function, call_for: _CallFor) -> _Function:
    """It takes the steps itself, since each may run in another context, as on a thread pool."""

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        _, reservation = run_blocking(reserve(BLOCKING, call_for(*args, **kwargs)))
        context = GeneratorContext(reservation)
        resume, given = generator.send, None
        try:
            while True:
                with context:
                    item = resume(given)
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:  # GeneratorExit too, which closes the generator
                    resume, given = generator.throw, error
        except StopIteration as end:
            return end.value
        finally:
            may_be_collected, given = isinstance(given, GeneratorExit), None
            close_blocking(reservation, may_be_collected=may_be_collected)

    return wrapper


def _around_async_generator(function: _Function, call_for: _CallFor) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        _, reservation = await reserve(ASYNCIO, call_for(*args, **kwargs))
        context = GeneratorContext(reservation)
        resume, given = generator.asend, None
        try:
            while True:
                with context:
                    item = await resume(given)
                try:
                    resume, given = generator.asend, (yield item)
                except GeneratorExit:
                    with context:
                        await generator.aclose()
                    raise
                except BaseException as error:
                    resume, given = generator.athrow, error
        except StopAsyncIteration:
            return
        finally:
            await reservation.close(ASYNCIO)

    return wrapper
