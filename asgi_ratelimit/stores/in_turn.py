"""A step whose limits cannot go in one command: several cluster slots, or HotKV's own commands."""

from collections.abc import Callable, Sequence

from ..core.step import CHARGE, REFUSED, Entry, Op, Outcome, Verdict, undoing
from ..runtime.io import IO, Work
from .contract import EmbeddedStore, Store
from .guarded_network import GuardedNetwork

# The positions of the entries that can go together, in the order in which to send the groups.
Grouping = Callable[[Sequence[Entry]], list[list[int]]]


class InTurn(GuardedNetwork):
    """Each group falls back alone, so that a dead node affects only its own keys."""

    def __init__(
        self,
        primary: Store,
        standby: EmbeddedStore,
        on_error: str,
        share: float,
        grouping: Grouping,
    ) -> None:
        super().__init__(primary, standby, on_error, share)
        self._grouping = grouping

    def step(self, io: IO, op: Op, entries: Sequence[Entry]) -> Work[Outcome]:
        if len(entries) > 1 and len(groups := self._grouping(entries)) > 1:
            return self._one_by_one(io, op, entries, groups)
        return super().step(io, op, entries)

    async def _one_by_one(
        self, io: IO, op: Op, entries: Sequence[Entry], groups: Sequence[list[int]]
    ) -> Outcome:
        verdicts: list[Verdict] = [(0, entry[0].capacity, 0, 0) for entry in entries]
        delay, refused, degraded, answered = 0, False, False, False
        for positions in groups:
            # After a refusal the rest are only looked at, to find the longest wait.
            asked = Op.PEEK if refused and op is CHARGE else op
            wait, answers, failed = await self.step(io, asked, [entries[i] for i in positions])
            for position, verdict in zip(positions, answers, strict=False):
                verdicts[position] = verdict
            delay, degraded = max(delay, wait), degraded or failed
            refused, answered = refused or wait == REFUSED, answered or bool(answers)
        if refused and op is CHARGE:
            if charged := undoing(entries, verdicts):
                await self.step(io, Op.CANCEL, charged)
            verdicts = [(0, *v[1:3], 0) if v[3] else v for v in verdicts]
        return REFUSED if refused else delay, verdicts if answered else (), degraded
