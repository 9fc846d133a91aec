"""`simulate`: who a policy would have refused, going by an access log."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import suggest
from .access_log.formats import FIELDS
from .access_log.reader import LogReader, read_lines
from .access_log.record import HiddenClients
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
from .output import Failure, Misuse, Remarks, conclude
from .simulation.plot import check_can_plot, draw
from .simulation.replay import Replay
from .simulation.report import findings, replay_notes, replay_warnings, show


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
