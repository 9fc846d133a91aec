"""The log's lines about bans. Unlike those about refusals, none is ever held back."""

from ...core.caller import escaped
from ...core.units import NEVER, SECOND, spell_period
from ...runtime.log import logger
from .records import Record


def log_ban(ban: Record) -> None:
    duration = ban.duration
    is_shadow, is_endless = ban.is_shadow, duration == NEVER
    logger.warning(
        "%s %s %s%s",
        "shadow: would have banned" if is_shadow else "banned",
        ban.shown_name,
        "with no end" if is_endless else f"for {_spelled(duration)}",
        escaped(ban.reason and f": {ban.reason}"),
        extra={
            "ratelimit_event": "would_ban" if is_shadow else "ban",
            "ratelimit_caller": ban.shown_name,
            "ratelimit_seconds": None if is_endless else duration / SECOND,
            "ratelimit_limit": ban.limit_name or None,
            "ratelimit_reason": escaped(ban.reason) or None,
        },
    )


def log_unban(name: str) -> None:
    logger.warning(
        "unbanned %s", name, extra={"ratelimit_event": "unban", "ratelimit_caller": name}
    )


def _spelled(duration: int) -> str:
    text = spell_period(duration)
    return text if text[0].isdigit() else f"1 {text}"
