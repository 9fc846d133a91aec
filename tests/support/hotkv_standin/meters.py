"""One caller's usage of a named limiter. Times are microseconds; all arithmetic is exact.

Each meter reports what is `used` now, can `add` to it, and says how long the `wait` is until
usage has fallen to a given level, which is at least 0 and below the present one.
"""

from collections import Counter, deque
from fractions import Fraction


class WindowLog:
    """Remembers every admission for one window."""

    def __init__(self, window):
        self._window = window
        self._entries = deque()
        self._total = 0

    def used(self, now):
        while self._entries and self._entries[0][0] <= now:
            self._total -= self._entries.popleft()[1]
        return self._total

    def add(self, now, cost):
        while cost < 0 and self._entries:
            expiry, newest = self._entries.pop()
            self._total -= newest
            cost, now = cost + newest, expiry - self._window
        if cost > 0:
            self._entries.append((now + self._window, cost))
            self._total += cost

    def wait(self, now, level):
        left = self.used(now)
        for expiry, cost in self._entries:
            left -= cost
            if left <= level:
                return expiry - now
        return 0


class WindowEstimate:
    """Counts fixed windows, and assumes that the previous one's admissions were evenly spread."""

    def __init__(self, window):
        self._window = window
        self._counts = Counter()

    def used(self, now):
        index, elapsed = divmod(now, self._window)
        overlap = Fraction(self._window - elapsed, self._window)
        return self._counts[index] + self._counts[index - 1] * overlap

    def add(self, now, cost):
        index = now // self._window
        current = max(0, self._counts[index] + cost)
        self._counts = Counter({index - 1: self._counts[index - 1], index: current})

    def wait(self, now, level):
        index, elapsed = divmod(now, self._window)
        previous, current = self._counts[index - 1], self._counts[index]
        if current <= level:
            return self._window * (1 - Fraction(level - current, previous)) - elapsed
        return self._window * (2 - Fraction(level, current)) - elapsed


class Bucket:
    """A level that falls steadily: a leaky bucket's water, or a token bucket's missing tokens."""

    def __init__(self, per_microsecond):
        self._rate = per_microsecond
        self._level = 0
        self._measured_at = 0

    def used(self, now):
        return max(0, self._level - max(0, now - self._measured_at) * self._rate)

    def add(self, now, cost):
        self._level = max(0, self.used(now) + cost)
        self._measured_at = max(now, self._measured_at)

    def wait(self, now, level):
        return (self.used(now) - level) / self._rate
