"""Recognising a RateLimitExceeded that was raised inside the app."""

from traceback import walk_tb

from ..core.errors import RateLimitExceeded

_FRAMEWORKS = ("django", "falcon", "fastapi", "flask", "litestar", "quart", "starlette")


def refusal_in(error: BaseException) -> RateLimitExceeded | None:
    """The refusal, if that is all the error is. Task groups wrap whatever they raise."""
    if isinstance(error, BaseExceptionGroup):
        refusals = [refusal_in(each) for each in error.exceptions]
        return refusals[0] if all(refusals) else None
    return error if isinstance(error, RateLimitExceeded) else None


def reached_framework(error: RateLimitExceeded) -> bool:
    """False if the app caught it, in which case a 500 that follows has another cause."""
    return any(
        str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAMEWORKS
        for frame, _ in walk_tb(error.__traceback__)
    )
