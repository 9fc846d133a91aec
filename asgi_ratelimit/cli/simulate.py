"""`simulate`: who a policy would have refused, going by an access log."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from datetime import UTC
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import install_hint, suggest
from ..core.units import BUILT_IN_UNITS, SECOND, spell_period
from ..policy.model import Policy
from .access_log import SORTED_LINES, LogReader, read_lines
from .arguments import (
    AppFolder,
    AppName,
    AsJson,
    IsFactory,
    PolicyPath,
    check_plan,
    import_app,
    load_policy,
)
from .dry_run import NO_MARKS
from .log_formats import FIELDS, HiddenClients, moment_of, spell_time
from .output import (
    HIDDEN,
    Failure,
    Misuse,
    Remarks,
    conclude,
    counted,
    excerpt,
    is_listed_key,
    limit_facts,
    print_facts,
    print_table,
    say,
    spell_limit,
    spell_seconds,
    spell_share,
)
from .replay import ADMITTED, MOST_CALLERS, REFUSED, SHADOWED, Replay, Timeline


def simulate(
    path: PolicyPath,
    log: Annotated[
        str,
        typer.Argument(
            metavar="LOG",
            help="Common, combined, JSON Lines, ALB, CloudFront or Envoy; may be gzip; "
            "- for standard input.",
        ),
    ],
    plot: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Draw the traffic: .png, .svg or .pdf."),
    ] = None,
    top: Annotated[
        int, typer.Option("--top", metavar="N", min=0, help="How many refused callers to list.")
    ] = 10,
    plan: Annotated[
        str | None,
        typer.Option(
            "--plan", metavar="PLAN", help="For users and API keys that the policy gives no plan."
        ),
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="FIELD=NAME", help="A JSON log's own name for a field."),
    ] = None,
    app: AppName = None,
    folder: AppFolder = ".",
    is_factory: IsFactory = False,
    as_json: AsJson = False,
) -> None:
    """Replay an access log and report who would have been refused. The store is never contacted."""
    reader = LogReader(dict(map(_field_name, fields or ())))
    if log == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise Misuse("'-' reads the log from standard input, but nothing is piped to it")
    if plot is not None:
        check_can_plot(Path(plot))
    policy = load_policy(path, store="memory://")  # so the live store's variables need not be set
    check_plan(plan, policy)
    if plan is not None:
        identity = replace(policy.identity, api_key_plan=plan, user_plan=plan)
        policy = replace(policy, identity=identity)

    remarks = Remarks()
    replay = Replay(policy, import_app(app, folder, is_factory) if app else None)
    hidden_clients = HiddenClients(policy.identity)
    with closing(read_lines(log, remarks.warnings)) as lines:
        replay.run(hidden_clients.counted_in(reader.requests(lines)))

    remarks.warnings += replay_warnings(replay, reader)
    remarks.warnings += hidden_clients.warnings()
    remarks.notes += replay_notes(replay)
    if not policy.enabled:
        remarks.notes.append("enabled is false; the log was replayed as if it were true")
    drawn = None
    if not replay.requests:
        remarks.errors.append("the log has no request that can be read")
    elif plot is not None:
        try:
            draw(replay.timeline, Path(plot))
            drawn = plot
        except Failure as failure:  # the findings are still worth having
            remarks.errors += failure.args
    if replay.requests and app is None:
        remarks.notes.append(NO_MARKS)
    conclude(findings(replay, reader, top) | {"plot": drawn}, show, remarks, as_json=as_json)


def _field_name(text: str) -> tuple[str, str]:
    field, _, name = (part.strip() for part in text.partition("="))
    if field not in FIELDS:
        raise Misuse(f"--field: unknown field {field!r:.60}; {suggest(field, FIELDS)}")
    if not name:
        raise Misuse(f"--field: expected a name after '{field}=', as in --field ip=client.address")
    return field, name


def replay_warnings(replay: Replay, reader: LogReader) -> Iterator[str]:
    yield from replay.dry_run.warnings
    if reader.unreadable:
        yield f"{reader.unreadable:,} of {counted(reader.lines, 'line')} could not be read"
    if reader.too_late:
        yield (
            f"left out {counted(reader.too_late, 'request')} more than {SORTED_LINES:,} lines and "
            "a minute out of order; sort the log by time, or join rotated logs oldest first"
        )
    if replay.undecided:
        yield (
            f"{counted(replay.undecided, 'request')} got an error in place of a decision, and so "
            "count as refused; a quota of several periods needs each caller's anchor in their attrs"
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
    for anchor in sorted(
        {limit.anchor for limit in quotas if limit.anchor and not limit.needs_anchor}
    ):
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


def findings(replay: Replay, reader: LogReader, top: int) -> dict[str, Any]:
    policy, callers = replay.dry_run.policy, replay.callers
    return {
        "lines": reader.lines,
        "unreadable": reader.unreadable,
        "out_of_order": reader.too_late,
        "requests": replay.requests,
        "first": spell_time(replay.first) if replay.requests else None,
        "last": spell_time(replay.last) if replay.requests else None,
        "admitted": replay.requests - replay.refused,
        "refused": replay.refused,
        "would_refuse": replay.would_refuse,
        "banned": replay.banned,
        "denied": replay.denied,
        "undecided": replay.undecided,
        "bans": replay.bans.count,
        "bans_in_shadow": replay.bans.in_shadow,
        "not_limited": replay.not_limited,
        "held": replay.held,
        "longest_hold": replay.longest_hold / SECOND,
        "callers": callers.seen,
        "callers_refused": callers.refused,
        "callers_are_exact": callers.is_exact,
        "limits": _by_limit(replay),
        "alerts": [
            alert._asdict() | {"count": count}
            for alert, count in sorted(replay.dry_run.alerts.items())
        ],
        "most_refused": [
            {
                "caller": _shown(who, policy),
                "plan": record.plan,
                "requests": callers.requests[who],
                "refused": record.refused,
                "would_refuse": record.would_refuse,
                "first": spell_time(record.first),
                "by": dict(Counter(dict(sorted(record.by_name.items()))).most_common()),
            }
            for who, record in callers.most_refused(top)
        ],
        "most_banned": [
            {
                "caller": _shown(each.who, policy),
                "by": each.limit_name,
                "shadow": each.is_shadow,
                "bans": each.count,
                "first": spell_time(each.first),
                "longest": each.longest / SECOND,
                "total": each.total / SECOND,
            }
            for each in replay.bans.most_banned(top)
        ],
        "unreadable_lines": [
            {"line": number, "reason": reason, "text": excerpt(text, policy)}
            for number, reason, text in reader.examples
        ],
        "step": replay.timeline.width // SECOND,
        "timeline": [
            {
                "time": spell_time(time),
                "admitted": counts[ADMITTED] + counts[SHADOWED],
                "refused": counts[REFUSED],
                "would_refuse": counts[SHADOWED],
            }
            for time, counts in replay.timeline.steps()
        ],
    }


def _shown(who: str, policy: Policy) -> str:
    """With Basic authentication, a key is often sent as the user's name."""
    return HIDDEN if is_listed_key(who.partition("user:")[2], policy) else who


def _by_limit(replay: Replay) -> list[dict[str, Any]]:
    """Overrides that are spelled alike are one row."""
    rows: dict[str, dict[str, Any]] = {}
    for limit, checked in replay.checked_by.items():
        facts = limit_facts(limit)
        row = rows.setdefault(repr(facts), facts | {"requests": 0, "refused": 0, "overage": 0})
        row["requests"] += checked
        row["refused"] += replay.refused_by.get(limit, 0)
        row["overage"] += replay.overage.get(limit, 0)
    return sorted(rows.values(), key=lambda row: (-row["refused"], row["name"]))


def show(answer: Mapping[str, Any]) -> None:
    if answer["requests"]:
        _show_totals(answer)
    else:
        say("No request was replayed")
    print_table(
        ("Name", "Limit", "Requests", "Refused", "Overage"),
        (
            (x["name"], spell_limit(x), x["requests"], x["refused"], _overage_of(x))
            for x in answer["limits"]
        ),
    )
    print_table(
        ("Name", "Quota", "Alert at", "Alerts"),
        (
            (x["name"], _spell_quota(x), spell_share(x["share"]), x["count"])
            for x in answer["alerts"]
        ),
    )
    print_table(
        ("Most refused", "Plan", "Requests", "Refused", "In shadow", "First at", "By"),
        (
            (
                *(each[key] for key in ("caller", "plan", "requests", "refused")),
                each["would_refuse"] if answer["would_refuse"] else "",
                each["first"],
                ", ".join(f"{name} {count:,}" for name, count in each["by"].items()),
            )
            for each in answer["most_refused"]
        ),
    )
    print_table(
        ("Most banned", "By", "Bans", "First at", "Longest", "In all"),
        (
            (
                each["caller"],
                each["by"] + (", in shadow" if each["shadow"] else ""),
                each["bans"],
                each["first"],
                spell_seconds(each["longest"]),
                spell_seconds(each["total"]),
            )
            for each in answer["most_banned"]
        ),
    )
    if answer["unreadable_lines"]:
        say("")
    for each in answer["unreadable_lines"]:
        say(f"Line {each['line']:,} was skipped: {each['reason']}")
        say(f"  {each['text']}")


def _overage_of(limit: Mapping[str, Any]) -> int | str:
    return int(limit["overage"]) if "overage" in (limit["quota"] or ()) else ""


def _spell_quota(alert: Mapping[str, Any]) -> str:
    return str(alert["rate"]) + ("" if alert["unit"] in BUILT_IN_UNITS else f", {alert['unit']}")


def _show_totals(answer: Mapping[str, Any]) -> None:
    def share(key: str) -> str:
        return f"{answer[key]:,} ({answer[key] / answer['requests']:.1%})"

    at_least = "" if answer["callers_are_exact"] else "at least "
    unlucky = f"{at_least}{answer['callers_refused']:,}" if answer["refused"] else "none"
    unlimited = f", {answer['not_limited']:,} of them under no limit"
    held = f"{answer['held']:,}, for up to {spell_seconds(answer['longest_hold'])}"
    banned = f"{answer['bans']:,}, which refused {counted(answer['banned'], 'request')}"
    print_facts(
        [
            ("Requests", f"{answer['requests']:,} from {answer['first']} to {answer['last']}"),
            ("Admitted", share("admitted") + (unlimited if answer["not_limited"] else "")),
            ("Held", held if answer["held"] else None),
            ("Refused", share("refused")),
            ("Bans", banned if answer["bans"] else None),
            ("By identity.deny", answer["denied"] or None),
            ("Shadow would ban", answer["bans_in_shadow"] or None),
            ("Shadow would refuse", share("would_refuse") if answer["would_refuse"] else None),
            ("Callers", f"{at_least}{answer['callers']:,}, of whom {unlucky} met a refusal"),
            ("Plot", answer["plot"]),
        ]
    )


_FORMATS = (".png", ".svg", ".pdf")
# Told apart with any kind of colour vision.
_LAYERS = (
    (ADMITTED, "Admitted", "#4477aa"),
    (SHADOWED, "Admitted, but a shadow limit would refuse", "#ccbb44"),
    (REFUSED, "Refused", "#d55e00"),
)


def check_can_plot(path: Path) -> None:
    """Before the replay, which may be long."""
    if path.suffix.lower() not in _FORMATS:
        raise Misuse(f"--plot: name the file {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}")
    try:
        if not path.parent.is_dir():
            raise Misuse(f"--plot: there is no folder {path.parent}")
        import matplotlib  # noqa: F401
    except OSError as error:
        raise Misuse(f"--plot: {path.parent}: {error.strerror}") from None
    except ModuleNotFoundError:
        raise Misuse(f"for --plot, {install_hint('plot')}") from None


def draw(timeline: Timeline, path: Path) -> None:
    from matplotlib import dates, ticker
    from matplotlib.figure import Figure

    steps = timeline.steps()
    starts = [time for time, _ in steps]
    edges: Any = [moment_of(time) for time in (*starts, starts[-1] + timeline.width)]
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    below = [0] * len(steps)
    for fate, label, colour in _LAYERS:
        own = [counts[fate] for _, counts in steps]
        above = [a + b for a, b in zip(below, own, strict=True)]
        if any(own) or fate != SHADOWED:
            label = f"{label}: {sum(own):,}"
            axes.stairs(above, edges, baseline=below, fill=True, color=colour, label=label, lw=0)
        below = above

    calendar: Any = dates  # its classes have no type hints
    locator = calendar.AutoDateLocator(tz=UTC, minticks=3)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(calendar.ConciseDateFormatter(locator, tz=UTC))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Time (UTC)", ylabel=f"Requests per {spell_period(timeline.width)}")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, None), axisbelow=True)
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", ncols=len(_LAYERS), frameon=False)
    try:
        figure.savefig(path, metadata={"Software": None} if path.suffix == ".png" else None)
    except OSError as error:
        raise Failure(f"--plot: {path} cannot be written ({error.strerror})") from None
