"""`simulate`: who a policy would have refused, going by an access log, and where the figures may
be off."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..core.caller import api_key_digest
from ..core.errors import install_hint, suggest
from ..core.units import BUILT_IN_UNITS, SECOND, spell_period
from ..policy.model import Policy
from .access_log import FIELDS, SORTED_LINES, LogReader, read_lines
from .arguments import AppOptions, PolicyOptions, PolicyPath, check_plan
from .dry_run import NO_MARKS
from .output import (
    HIDDEN,
    Cell,
    Facts,
    Misuse,
    Report,
    counted,
    limit_facts,
    spell_limit,
    spell_seconds,
    spell_share,
    spell_time,
    without_passwords,
)
from .replay import MOST_CALLERS, Replay, Timeline, largest

_LOG = "Common, combined, JSON Lines, ALB, CloudFront or Envoy; may be gzip; - for standard input."
_PLAN = "For users and API keys that the policy gives no plan."
_TOTALS = ("refused", "would_refuse", "banned", "denied", "undecided", "bans", "bans_in_shadow")
_LONGEST_EXCERPT = 100
_QUERY = re.compile(r"\?[^\s\"]+")
_WORD = re.compile(r"[^\s\"',;:&?/\[\]{}()]+")
_LONG_TOKEN = re.compile(r"[\w+=-]{20,}")
_SECRET_NAMES = ("key", "token", "secret", "passw", "auth", "bearer", "cookie")
# Told apart with any kind of colour vision.
_LAYERS = (
    ("passed", "Admitted", "#4477aa"),
    ("would_refuse", "Admitted, but a shadow limit would refuse", "#ccbb44"),
    ("refused", "Refused", "#d55e00"),
)


def simulate(
    report: Report,
    path: PolicyPath,
    app: AppOptions,
    log: Annotated[str, Argument(metavar="LOG", help=_LOG)],
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw the traffic: .png, .svg or .pdf.")
    ] = None,
    top: Annotated[int, Option(metavar="N", min=0, help="How many refused callers to list.")] = 10,
    plan: Annotated[str | None, Option("--plan", metavar="PLAN", help=_PLAN)] = None,
    field: Annotated[
        list[str] | None, Option(metavar="FIELD=NAME", help="A JSON log's own name for a field.")
    ] = None,
) -> None:
    """Replay an access log and report who would have been refused. The store is never contacted."""
    reader = LogReader(dict(map(_field_name, field or ())))
    if log == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise Misuse("'-' reads the log from standard input, but nothing is piped to it")
    if plot is not None:
        _check_can_plot(Path(plot))
    policy = PolicyOptions(
        path, "memory://"
    ).load()  # so the live store's variables need not be set
    check_plan(plan, policy)
    if plan is not None:
        identity = replace(policy.identity, api_key_plan=plan, user_plan=plan)
        policy = replace(policy, identity=identity)
    replay = Replay(policy, app.load())
    with closing(read_lines(log, report.warnings)) as lines:
        replay.run(reader.requests(lines))

    report.findings = findings(replay, reader, top) | {"plot": None}
    report.warnings += _warnings(replay, reader)
    report.notes += _notes(replay)
    if not policy.enabled:
        report.notes.append("enabled is false; the log was replayed as if it were true")
    if not replay.requests:
        report.errors.append("the log has no request that can be read")
    elif plot is not None:
        try:
            _draw(replay.timeline, Path(plot))
            report.findings["plot"] = plot
        except OSError as error:  # the findings are still worth having
            report.errors.append(f"--plot: {plot} cannot be written ({error.strerror})")
    if replay.requests and app.app is None:
        report.notes.append(NO_MARKS)
    _show(report, report.findings)


def _field_name(text: str) -> tuple[str, str]:
    field, _, name = (part.strip() for part in text.partition("="))
    if field not in FIELDS:
        raise Misuse(f"--field: unknown field {field!r:.60}; {suggest(field, FIELDS)}")
    if not name:
        raise Misuse(f"--field: expected a name after '{field}=', as in --field ip=client.address")
    return field, name


def _warnings(replay: Replay, reader: LogReader) -> Iterator[str]:
    policy = replay.dry_run.policy
    yield from replay.dry_run.warnings
    if reader.unreadable:
        yield f"{reader.unreadable:,} of {counted(reader.lines, 'line')} could not be read"
    if reader.too_late:
        yield (
            f"left out {counted(reader.too_late, 'request')} more than {SORTED_LINES:,} lines and "
            "a minute out of order; sort the log by time, or join rotated logs oldest first"
        )
    if undecided := replay.totals["undecided"]:
        yield (
            f"{counted(undecided, 'request')} got an error in place of a decision, and so "
            "count as refused; a quota of several periods needs each caller's anchor in their attrs"
        )
    if replay.filled_the_store:
        yield (
            f"the store filled up (max_keys = {policy.store.max_keys:,}) and "
            "dropped budgets, as an embedded one would; for a Redis store, raise max_keys here"
        )
    if replay.hidden_clients:
        yield (
            f"{counted(replay.hidden_clients, 'request')} came from a trusted proxy with no "
            f"{policy.identity.forwarded_header.decode()} in the log, so the proxy's address "
            "stood for the client's; log that header, or use the log of the outermost proxy"
        )


def _notes(replay: Replay) -> Iterator[str]:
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
    for anchor in sorted({x.anchor for x in quotas if x.anchor and not x.needs_anchor}):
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


def findings(replay: Replay, reader: LogReader, top: int) -> Facts:
    policy, callers, totals = replay.dry_run.policy, replay.callers, replay.totals
    return {
        "lines": reader.lines,
        "unreadable": reader.unreadable,
        "out_of_order": reader.too_late,
        "requests": replay.requests,
        "first": spell_time(replay.first) if replay.requests else None,
        "last": spell_time(replay.last) if replay.requests else None,
        "admitted": replay.requests - totals["refused"],
        **{name: totals[name] for name in (*_TOTALS, "not_limited", "held")},
        "longest_hold": replay.longest_hold / SECOND,
        "callers": len(callers.requests) if callers.is_exact else MOST_CALLERS,
        "callers_refused": callers.refused,
        "callers_are_exact": callers.is_exact,
        "limits": _by_limit(replay),
        "alerts": [
            {"name": name, "rate": rate, "unit": unit, "share": share, "count": count}
            for (name, rate, unit, share), count in sorted(replay.dry_run.alerts.items())
        ],
        "most_refused": [
            {
                "caller": _shown(who, policy),
                "plan": each.plan,
                "requests": callers.requests[who],
                "refused": each.refused,
                "would_refuse": each.total - each.refused,
                "first": spell_time(each.first),
                "by": dict(sorted(each.by_name.items(), key=lambda x: (-x[1], x[0]))),
            }
            for who, each in largest(callers.refusals, top, attrgetter("total")).items()
        ],
        "most_banned": [
            {
                "caller": _shown(each.first.who, policy),
                "by": each.first.limit_name,
                "shadow": each.first.is_shadow,
                "bans": each.count,
                "first": spell_time(each.first.changed_at),
                "longest": each.longest / SECOND,
                "total": each.total / SECOND,
            }
            for each in largest(replay.bans, top, attrgetter("total")).values()
        ],
        "unreadable_lines": [
            {"line": number, "reason": reason, "text": _excerpt(text, policy)}
            for number, reason, text in reader.examples
        ],
        "step": replay.timeline.width,
        "timeline": [
            {"time": spell_time(second * SECOND), "admitted": counts.total() - counts["refused"]}
            | {fate: counts[fate] for fate in ("refused", "would_refuse")}
            for second, counts in replay.timeline.steps()
        ],
    }


def _by_limit(replay: Replay) -> list[Facts]:
    """Overrides that are spelled alike are one row."""
    rows: dict[str, Facts] = {}
    for limit, checked in replay.checked_by.items():
        facts = limit_facts(limit)
        row = rows.setdefault(repr(facts), facts | {"requests": 0, "refused": 0, "overage": 0})
        row["requests"] += checked
        row["refused"] += replay.refused_by[limit]
        row["overage"] += replay.overage[limit]
    return sorted(rows.values(), key=lambda row: (-row["refused"], row["name"]))


def _shown(who: str, policy: Policy) -> str:
    """With Basic authentication, a key is often sent as the user's name."""
    return HIDDEN if api_key_digest(who.partition("user:")[2]) in policy.api_keys else who


def _excerpt(line: str, policy: Policy) -> str:
    """The start of an unreadable log line, with anything that could be an API key hidden."""
    names = (*_SECRET_NAMES, *(name.decode() for _, name in policy.identity.key_sources))
    text = _QUERY.sub(f"?{HIDDEN}", without_passwords(line[: 10 * _LONGEST_EXCERPT]))
    text = _WORD.sub(lambda x: HIDDEN if api_key_digest(x[0]) in policy.api_keys else x[0], text)
    text = _LONG_TOKEN.sub(HIDDEN, text)
    if found := re.search("|".join(map(re.escape, names)), text, re.IGNORECASE):
        text = text[: found.end()] + HIDDEN
    return text if len(text) <= _LONGEST_EXCERPT else text[:_LONGEST_EXCERPT] + "..."


def _show(report: Report, found: Facts) -> None:
    if found["requests"]:
        report.list_facts(_totals(found))
    else:
        report.say("No request was replayed")
    limits, alerts, refused, banned = [], [], [], []
    for x in found["limits"]:
        overage = x["overage"] if "overage" in (x["quota"] or ()) else ""
        limits.append((x["name"], spell_limit(x), x["requests"], x["refused"], overage))
    report.table(("Name", "Limit", "Requests", "Refused", "Overage"), limits)
    for x in found["alerts"]:
        quota = x["rate"] + ("" if x["unit"] in BUILT_IN_UNITS else f", {x['unit']}")
        alerts.append((x["name"], quota, spell_share(x["share"]), x["count"]))
    report.table(("Name", "Quota", "Alert at", "Alerts"), alerts)
    for x in found["most_refused"]:
        shadow = x["would_refuse"] if found["would_refuse"] else ""
        by = ", ".join(f"{name} {count:,}" for name, count in x["by"].items())
        counts = x["requests"], x["refused"], shadow
        refused.append((x["caller"], x["plan"], *counts, x["first"], by))
    headings = ("Most refused", "Plan", "Requests", "Refused", "In shadow", "First at", "By")
    report.table(headings, refused)
    for x in found["most_banned"]:
        by = x["by"] + (", in shadow" if x["shadow"] else "")
        lengths = map(spell_seconds, (x["longest"], x["total"]))
        banned.append((x["caller"], by, x["bans"], x["first"], *lengths))
    report.table(("Most banned", "By", "Bans", "First at", "Longest", "In all"), banned)
    if found["unreadable_lines"]:
        report.say()
    for x in found["unreadable_lines"]:
        report.say(f"Line {x['line']:,} was skipped: {x['reason']}")
        report.say(f"  {x['text']}")


def _totals(found: Facts) -> dict[str, Cell]:
    def share(key: str) -> str:
        return f"{found[key]:,} ({found[key] / found['requests']:.1%})"

    at_least = "" if found["callers_are_exact"] else "at least "
    unlucky = f"{at_least}{found['callers_refused']:,}" if found["refused"] else "none"
    unlimited = f", {found['not_limited']:,} of them under no limit"
    held = f"{found['held']:,}, for up to {spell_seconds(found['longest_hold'])}"
    banned = f"{found['bans']:,}, which refused {counted(found['banned'], 'request')}"
    return {
        "Requests": f"{found['requests']:,} from {found['first']} to {found['last']}",
        "Admitted": share("admitted") + (unlimited if found["not_limited"] else ""),
        "Held": held if found["held"] else None,
        "Refused": share("refused"),
        "Bans": banned if found["bans"] else None,
        "By identity.deny": found["denied"] or None,
        "Shadow would ban": found["bans_in_shadow"] or None,
        "Shadow would refuse": share("would_refuse") if found["would_refuse"] else None,
        "Callers": f"{at_least}{found['callers']:,}, of whom {unlucky} met a refusal",
        "Plot": found["plot"],
    }


def _check_can_plot(path: Path) -> None:
    """Before the replay, which may be long."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Misuse("--plot: name the file .png, .svg or .pdf")
    try:
        if not path.parent.is_dir():
            raise Misuse(f"--plot: there is no folder {path.parent}")
        import matplotlib  # noqa: F401
    except OSError as error:
        raise Misuse(f"--plot: {path.parent}: {error.strerror}") from None
    except ModuleNotFoundError:
        raise Misuse(f"for --plot, {install_hint('plot')}") from None


def _draw(timeline: Timeline, path: Path) -> None:
    from matplotlib import dates, ticker
    from matplotlib.figure import Figure

    starts, steps = zip(*timeline.steps(), strict=True)
    edges: Any = [datetime.fromtimestamp(x, UTC) for x in (*starts, starts[-1] + timeline.width)]
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    below = [0] * len(steps)
    for fate, label, colour in _LAYERS:
        own = [counts[fate] for counts in steps]
        above = [a + b for a, b in zip(below, own, strict=True)]
        if any(own) or fate != "would_refuse":
            label = f"{label}: {sum(own):,}"
            axes.stairs(above, edges, baseline=below, fill=True, color=colour, label=label, lw=0)
        below = above

    calendar: Any = dates  # its classes have no type hints
    locator = calendar.AutoDateLocator(tz=UTC, minticks=3)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(calendar.ConciseDateFormatter(locator, tz=UTC))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Time (UTC)", ylabel=f"Requests per {spell_period(timeline.width * SECOND)}")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, None), axisbelow=True)
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", ncols=len(_LAYERS), frameon=False)
    figure.savefig(path, metadata={"Software": None} if path.suffix == ".png" else None)
