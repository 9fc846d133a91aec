"""Traffic over time, in a bounded number of steps that widen as the log goes on."""

from ...core.units import SECOND

ADMITTED, SHADOWED, REFUSED = range(3)

_MOST_STEPS = 300
# Each divides the next, so that steps merge exactly.
_WIDTHS = tuple(
    seconds * SECOND for seconds in (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10800, 21600, 86400)
)


class Timeline:
    def __init__(self) -> None:
        self.width = _WIDTHS[0]
        self._steps: dict[int, list[int]] = {}

    def count(self, time: int, fate: int) -> None:
        """Times never go back."""
        counts = self._steps.get(time // self.width)
        if counts is None:
            while self._steps and time // self.width - next(iter(self._steps)) >= _MOST_STEPS:
                self._widen()
            counts = self._steps.setdefault(time // self.width, [0, 0, 0])
        counts[fate] += 1

    def steps(self) -> list[tuple[int, list[int]]]:
        """The start of each step, quiet ones too, and its count for each fate."""
        numbers = range(min(self._steps), max(self._steps) + 1) if self._steps else ()
        return [(n * self.width, self._steps.get(n, [0, 0, 0])) for n in numbers]

    def _widen(self) -> None:
        wider = next((width for width in _WIDTHS if width > self.width), self.width * 2)
        merged: dict[int, list[int]] = {}
        for number, counts in self._steps.items():
            sums = merged.setdefault(number * self.width // wider, [0, 0, 0])
            sums[:] = map(sum, zip(sums, counts, strict=True))
        self.width, self._steps = wider, merged
