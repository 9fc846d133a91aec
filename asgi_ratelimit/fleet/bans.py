"""Bans: who is banned, and the refusals that count towards a ban.

Theory of operation. The store keeps both in a fixed number of notes, called pages, and a caller's
name picks the page. A page holds a bounded number of entries, so no traffic can make them grow.
`records.py` and `counts.py` have the formats.

`BanList` is this process's copy of every page of bans, so a check asks no store. Whoever changes a
page broadcasts its number, and the others read it again. A ban by hand goes to the store first. A
limit's ban holds here first, and is sent until the store has it, unless the store is memory.

`Refusals` counts in this process and adds to the store's count, which is the fleet's. It does that
within the request, unless the caller or the process is flooding: those go in batches.

Throughout:

1. A caller has one record, and each change to it has a later `changed_at` than the one before.
   Of two records the later wins, except that a limit's ban never replaces a ban in force.
2. A record outlives its ban, to choose the next duration and to stop an older one coming back.
3. Refusals are counted under the record's `changed_at`, so each ban and unban starts a new count.
4. A page has a random origin and a rising version. If a process finds that either has been lost,
   as when Redis restarts, it sends the records that it holds again.

Times are the hosts' Unix time.
"""

from ..core.caller import escaped
from ..core.units import NEVER, SECOND, spell_period
from ..runtime.log import logger
from .ban_records import Record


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
