"""What a replay could not know, and so where its figures may differ from the real ones."""

from collections.abc import Iterator

from ...core.units import SECOND
from ..access_log.reader import SORTED_LINES, LogReader
from ..wording import counted
from .callers import MOST_CALLERS
from .replay import Replay


def replay_warnings(replay: Replay, reader: LogReader) -> Iterator[str]:
    yield from replay.dry_run.warnings
    if reader.unreadable:
        yield f"{reader.unreadable:,} of {counted(reader.lines, 'line')} could not be read"
    if reader.too_late:
        yield (
            f"left out {counted(reader.too_late, 'request')} more than {SORTED_LINES:,} lines and "
            "a minute out of order; sort the log by time, or join rotated logs oldest first"
        )
    if replay.filled_the_store:
        yield (
            f"the store filled up (max_keys = {replay.dry_run.policy.store.max_keys:,}) and "
            "dropped budgets, as an embedded one would; for a Redis store, raise max_keys here"
        )


def replay_notes(replay: Replay) -> Iterator[str]:
    if replay.unknown_keys:
        yield (
            f"the policy does not list the API key of {counted(replay.unknown_keys, 'request')}, "
            "so it bought nothing; if the app's lookup knows those keys, give --plan"
        )
    if replay.already_refused:
        yield (
            f"the log has {counted(replay.already_refused, 'request')} that got 429 at the time; "
            "those were replayed like any other"
        )
    if replay.skipped_slots:
        yield "concurrent limits were left out, since each request ends at once in a replay"
    if quotas := [limit for limit in replay.checked_by if limit.algorithm.follows_calendar]:
        yield "quotas start unused at the log's first line, and get no top-ups"
    for anchor in sorted({limit.anchor for limit in quotas if limit.anchor}):
        yield f"callers with no {anchor!r} in the policy's attrs have the calendar's periods"
    if replay.without_status and any(limit.refund_on for limit in replay.checked_by):
        yield f"refund_on skipped {counted(replay.without_status, 'line')} with no status"
    if not replay.has_fractions:
        for limit in replay.refused_by:
            if 0 < limit.capacity * limit.period <= limit.count * SECOND:
                yield (
                    "the log's times are whole seconds, which bunches requests, so "
                    f"{limit.name!r} ({limit.rate}) may refuse fewer than shown"
                )
    if not replay.callers.is_exact:
        yield (
            f"with over {MOST_CALLERS:,} callers, the figures for callers are lower bounds; the "
            "totals and the figures for limits are exact"
        )
