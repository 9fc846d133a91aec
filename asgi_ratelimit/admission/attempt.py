"""`limiter.attempt`: charge first, and refund only on a stated success."""

from functools import partial
from typing import Final, Self

from ..core.decision import Decision
from ..core.errors import ConfigError, RateLimitExceeded
from ..engine.engine import Engine
from ..runtime.io import ASYNCIO, BLOCKING, IO, run_blocking, run_soon
from .direct import charge, subject_of
from .keys import Key
from .receipt import Receipt
from .subject import Subject

_UNIT_ADVICE: Final = "an attempt cannot charge it; use limiter.hold(name, key, {unit}=N)"


class Attempt:
    """A context manager, sync or async. `decision` is set on entry."""

    decision: Decision

    def __init__(self, engine: Engine, name: str, key: Key) -> None:
        # Mistakes are errors here, and not only on entry.
        _check_refundable(subject_of(engine, name, key))
        self._charge = partial(
            charge,
            engine=engine,
            name=name,
            key=key,
            cost=1,
            units={},
            unit_advice=_UNIT_ADVICE,
            is_secret=True,
        )
        self._receipt: Receipt | None = None
        self._succeeded = False
        self._open = False

    def succeeded(self) -> None:
        """Give the charge back when the block ends."""
        self._succeeded = True
        if not self._open:
            run_soon(self._exit)

    def __enter__(self) -> Self:
        return run_blocking(self._enter(BLOCKING))

    def __exit__(self, *exc_info: object) -> None:
        run_blocking(self._exit(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNCIO)

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exit(ASYNCIO)

    async def _enter(self, io: IO) -> Self:
        self._receipt = await self._charge(io)
        self.decision = self._receipt.decision()
        if not self.decision:
            raise RateLimitExceeded(self.decision)
        self._open, self._succeeded = True, False
        return self

    async def _exit(self, io: IO) -> None:
        self._open = False
        if self._succeeded and self._receipt is not None:
            await self._receipt.refund(io)


def _check_refundable(subject: Subject) -> None:
    if subject.scope.policy.store.url.kind != "hotkv":
        return
    from ..stores.hotkv.native import needs_script  # only a HotKV's users pay for this import

    if not all(map(needs_script, subject.limits())):
        raise ConfigError(
            f"{subject.scope.name!r} uses one of HotKV's own commands, which cannot give a "
            "successful attempt back; set refundable = true on it"
        )
