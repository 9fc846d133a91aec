"""`limiter.throttle`: a hold around each call of a function, a coroutine or a generator."""

import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from functools import wraps
from typing import Any, Final, ParamSpec, TypeAlias, TypeVar

from ..admission.demand import WorkKind
from ..admission.engine import Engine
from ..admission.work import Resumption
from ..core.errors import ConfigError
from ..core.units import COST, checked_amount
from ..identity.hooks import is_async
from ..policy.model import check_name, checked_units
from ..runtime.collector import is_collecting, run_apart
from ..runtime.io import ASYNCIO, BLOCKING, is_failure, run_blocking
from .call import Call
from .hold import Hold, end_blocking, reserve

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
        self._engine, self._name, self._max_wait = engine, name, max_wait
        self._key, self._cost, self._units = key, cost, units

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        throttled: Callable[P, R] = self._throttled(function)
        return throttled

    def _throttled(self, function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self._throttled(function.__func__))
        # A Celery task would lose its methods, and its worker would still run the bare function.
        if not callable(function) or inspect.isclass(function) or hasattr(function, "apply_async"):
            raise ConfigError(
                f"@limiter.throttle takes a function, not {function!r:.60}; put it directly above "
                "the def, below any other decorator"
            )
        key_of = _from_arguments(self._key, function)
        cost_of = _from_arguments(self._cost, function)
        unit_amounts = {unit: _from_arguments(n, function) for unit, n in self._units.items()}

        def call_for(*args: Any, **kwargs: Any) -> Call:
            amounts = {unit: of(*args, **kwargs) for unit, of in unit_amounts.items()}
            key, cost = key_of(*args, **kwargs), cost_of(*args, **kwargs)
            return Call(self._engine, self._name, key, cost, amounts, WorkKind.HOLD, _UNIT_ADVICE)

        if inspect.isasyncgenfunction(function):
            around = _around_async_generator
        elif inspect.isgeneratorfunction(function):
            around = _around_generator
        else:
            around = _around_coroutine if is_async(function) else _around_function
        wrapper: Any = wraps(function)(around(function, call_for, self._max_wait))
        # Celery checks a task's arguments with `getfullargspec`, which ignores `__wrapped__`.
        with suppress(ValueError, NameError):  # a built-in, or annotations that are not defined yet
            wrapper.__signature__ = inspect.signature(function)
        return wrapper


def _around_function(function: _Function, call_for: _CallFor, max_wait: int) -> _Function:
    """Only its result shows whether a plain function does the work or leaves it for later."""
    inner = inspect.unwrap(function)
    wraps_generator = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with Hold(lambda: call_for(*args, **kwargs), max_wait):
            result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()  # or Python would also warn that it was never awaited
        elif not (wraps_generator and isinstance(result, _RUNS_LATER)):
            return result
        raise ConfigError(_ENDS_TOO_SOON.format(getattr(function, "__qualname__", "the function")))

    return wrapper


def _around_coroutine(function: _Function, call_for: _CallFor, max_wait: int) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        async with Hold(lambda: call_for(*args, **kwargs), max_wait):
            return await function(*args, **kwargs)

    return wrapper


def _around_generator(function: _Function, call_for: _CallFor, max_wait: int) -> _Function:
    """It takes the steps itself, since each may run in another context, as on a thread pool."""

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        call = call_for(*args, **kwargs)
        run_blocking(reserve(BLOCKING, call, max_wait))
        context = Resumption(call)
        resume, given = generator.send, None

        def step() -> Any:
            with context:
                return resume(given)

        try:
            while True:
                item = run_apart(step) if is_collecting() else step()
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:  # GeneratorExit too, which closes the generator
                    resume, given = generator.throw, error
        except StopIteration as end:
            return end.value
        except BaseException as error:
            call.has_failed = is_failure(error)
            raise
        finally:
            may_be_collected, given = isinstance(given, GeneratorExit), None
            end_blocking(call, may_be_collected=may_be_collected)

    return wrapper


def _around_async_generator(function: _Function, call_for: _CallFor, max_wait: int) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        call = call_for(*args, **kwargs)
        await reserve(ASYNCIO, call, max_wait)
        context = Resumption(call)
        step = _first_step(generator)
        try:
            while True:
                with context:
                    item = await step
                try:
                    step = generator.asend((yield item))
                except GeneratorExit:
                    with context:
                        await generator.aclose()
                    raise
                except BaseException as error:
                    step = generator.athrow(error)
        except StopAsyncIteration:
            return
        except BaseException as error:
            call.has_failed = is_failure(error)
            raise
        finally:
            await call.end(ASYNCIO)

    return wrapper


def _first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Hides the generator from the event loop, which would close it while its wrapper does too."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


_HAS_A_NAME: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _from_arguments(given: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """What gives the value of `given`, when called with the arguments of a call to `function`.

    If `given` names only parameters of `function`, it gets just those, with their defaults.
    """
    if not callable(given):
        return lambda *args, **kwargs: given
    with_all: Callable[..., Any] = given
    try:
        wanted, offered = _signature(given).parameters, _signature(function)
    except (ValueError, TypeError):  # a built-in may have no signature
        return with_all
    if not all(x.kind in _HAS_A_NAME and x.name in offered.parameters for x in wanted.values()):
        return with_all

    def with_those_named(*args: Any, **kwargs: Any) -> Any:
        call = offered.bind(*args, **kwargs)
        call.apply_defaults()
        return given(**{name: call.arguments[name] for name in wanted})

    return with_those_named


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator may add or drop arguments, so the function that it wraps is no guide."""
    if sys.version_info >= (3, 14):  # which would evaluate annotations that are not defined yet
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    return inspect.signature(function, follow_wrapped=False)
