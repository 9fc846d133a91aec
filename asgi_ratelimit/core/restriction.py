"""The refusals that no budget decides."""

from .step import Outcome


class Paused(Outcome):
    """A refusal by a pause. The caller has done nothing wrong, so it counts towards no ban."""

    __slots__ = ()


class Banned(Outcome):
    """A refusal by a ban or by `identity.deny`. It has no verdicts."""

    __slots__ = ("limit_name", "wait")

    def __init__(self, wait: int, limit_name: str | None = None) -> None:
        super().__init__(False)
        # NEVER if it has no end.
        self.wait = wait
        # The limit whose refusals led to the ban, if one did.
        self.limit_name = limit_name
