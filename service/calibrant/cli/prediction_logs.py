"""The commands that read a log of predictions: replay, fit and send."""

import atexit
import gc
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from calibrant.cli.options import declare_option, parse_assignments
from calibrant.cli.paths import validate_output_path
from calibrant.cli.terminal import escape_unprintable, print_diagnostic
from calibrant.errors import Invalid, NotFound, Refusal
lazy from calibrant.cli.inputs import open_logs
lazy from calibrant.cli.summaries import format_fit_report, format_replay_report, format_row_notices
lazy from calibrant.client import Client
lazy from calibrant.client.connection import Connection
lazy from calibrant.dashboard import render_standalone_page
lazy from calibrant.offline.order import OrderedLog
lazy from calibrant.offline.replay import fit_log, replay_log
lazy from calibrant.offline.send import RETRY_TIMEOUT, send_logs
lazy from calibrant.report import Report
lazy from calibrant.settings import Settings

_FILES_HELP = "Files of rows, directories of parts, or - for standard input."
_RECEIPT_COUNTS = ("accepted", "duplicates", "conflicts", "late", "unmatched")

FilesArgument = Annotated[list[Path], typer.Argument(help=_FILES_HELP, metavar="FILE...")]
SetOption = Annotated[
    list[str] | None,
    declare_option(
        "A setting, such as events.pooling=max. May be repeated.", "--set", metavar="NAME=VALUE"
    ),
]
OutcomesOption = Annotated[
    list[Path] | None,
    declare_option("Separate outcomes, keyed by id, event or ts. May be repeated.", metavar="FILE"),
]
SkipInvalidOption = Annotated[
    bool, declare_option("Skip invalid rows, and count them.", "--skip-invalid")
]
JsonOption = Annotated[bool, declare_option("Print the whole report as JSON.", "--json")]
MethodOption = Annotated[
    str | None,
    declare_option("Fit temperature, platt, isotonic, scale or map. Default: the recommended one."),
]


def replay_file(
    files: FilesArgument,
    assignments: SetOption = None,
    outcomes: OutcomesOption = None,
    delay: Annotated[
        int, declare_option("Delay each outcome by N rows.", metavar="N", min=0, max=2**40)
    ] = 0,
    calibration: Annotated[
        list[Path] | None,
        declare_option("Labelled rows to fit and deploy first. May be repeated.", metavar="FILE"),
    ] = None,
    method: MethodOption = None,
    skip_invalid: SkipInvalidOption = False,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None, declare_option("Write the figures as one HTML file.", metavar="OUT")
    ] = None,
    fail_on_alert: Annotated[
        bool, declare_option("Exit with status 1 if a warning fired.", "--fail-on-alert")
    ] = False,
) -> None:
    """Run a log through the service's engine, with no server."""
    settings = parse_assignments(assignments)
    if method and not calibration:
        raise Invalid("--method requires --calibration, the file of rows to fit on")
    if html:
        validate_output_path(html, [*files, *(outcomes or ()), *(calibration or ())])
    _tune_garbage_collector()
    with open_logs("Replaying", skip_invalid) as opener:
        log = opener.open_log(files)
        stream = OrderedLog(log, opener.open_log(outcomes, "outcomes") if outcomes else None, delay)
        calibration_log = opener.open_log(calibration) if calibration else None
        name = _derive_monitor_name(min(files))
        replay = replay_log(name, settings, stream, calibration_log, method)
    if html:
        html.write_text(render_standalone_page(replay.build_details()), encoding="utf-8")
    report = replay.build_report()
    _print_row_notices(replay.calibration_counts or {}, "--calibration: ")
    _print_row_notices(report["counts"])
    _print_report(report, format_replay_report(report), as_json)
    if fail_on_alert and replay.has_warning():
        raise typer.Exit(1)


def fit_file(
    files: FilesArgument,
    assignments: SetOption = None,
    outcomes: OutcomesOption = None,
    method: MethodOption = None,
    skip_invalid: SkipInvalidOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fit calibrations on labelled rows, and recommend one."""
    settings = parse_assignments(assignments)
    _tune_garbage_collector()
    with open_logs("Fitting", skip_invalid) as opener:
        log = opener.open_log(files)
        stream = OrderedLog(log, opener.open_log(outcomes, "outcomes") if outcomes else None)
        report, counts = fit_log(settings, stream, method)
    _print_row_notices(counts)
    _print_report(report, format_fit_report(report), as_json)


def send_file(
    monitor: Annotated[str, declare_option("The monitor to send to.", metavar="NAME")],
    files: Annotated[
        list[Path] | None, typer.Argument(help=_FILES_HELP, metavar="[FILE]...")
    ] = None,
    url: Annotated[
        str, typer.Option(help="The service's base URL.", metavar="URL", envvar="CALIBRANT_URL")
    ] = "http://127.0.0.1:8000",
    assignments: SetOption = None,
    outcomes: OutcomesOption = None,
    skip_invalid: SkipInvalidOption = False,
) -> None:
    """Post a log to a running service. Rows that an earlier send delivered count only once.

    The token is the first of CALIBRANT_TOKEN, CALIBRANT_ADMIN_TOKEN and CALIBRANT_INGEST_TOKEN
    that is set.
    """
    patch = parse_assignments(assignments)
    if not files and not outcomes:
        raise Invalid("send requires a FILE of predictions, --outcomes, or both")
    # The short timeout makes the command fail quickly if the service is unreachable.
    with Client(monitor, url, timeout=2) as probe_client:
        report_before, can_read = _read_report(probe_client)
    current = Settings.model_validate(report_before["settings"] if report_before else {})
    settings = current.apply_patch(patch)
    if not can_read:
        print_diagnostic(
            "this token cannot read the monitor's settings; --set only controls file parsing"
        )
    if not can_read or settings == current:
        patch = {}
    with (
        Client(monitor, url, timeout=RETRY_TIMEOUT) as client,
        closing(Connection(url, monitor, None, RETRY_TIMEOUT)) as connection,
        open_logs("Sending", skip_invalid) as opener,
    ):

        def configure_monitor(implied_settings: dict[str, Any]) -> None:
            if changes := patch | implied_settings:
                client.configure(**changes)

        log = opener.open_log(files) if files else None
        outcome_log = opener.open_log(outcomes, "outcomes") if outcomes else None
        counts = send_logs(
            connection, settings, log, outcome_log, configure_monitor, opener.set_progress
        )
        report, _ = _read_report(client)
    if report:  # A receipt does not say what the rows displaced.
        expired_before = report_before["counts"]["expired"] if report_before else 0
        counts["expired"] = report["counts"]["expired"] - expired_before
    _print_row_notices({**counts, "unmatched_outcomes": counts["unmatched"]})
    if counts["unmatched"] and counts["unmatched"] == counts["outcome_rows"]:
        print_diagnostic("no `id`, `event` or `ts` in --outcomes matched a prediction")
    summary = ", ".join(f"{counts[name]:,} {name}" for name in _RECEIPT_COUNTS if counts[name])
    typer.echo(f"Sent to {monitor}: {summary}.")


def _tune_garbage_collector() -> None:
    """Collect rarely, and not at exit. Call this before the lazy imports resolve.

    By default, collections during library import and shutdown take a fifth of a short run.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _read_report(client: Client) -> tuple[Report | None, bool]:
    """Return the monitor's report if there is one, and whether the token may read it."""
    try:
        return client.report(), True
    except NotFound:
        return None, True
    except Refusal as refusal:
        if refusal.status == 401:
            raise Invalid("the service requires a valid token: set CALIBRANT_TOKEN") from None
        if refusal.status != 403:
            raise
        return None, False


def _print_row_notices(counts: Mapping[str, Any], prefix: str = "") -> None:
    for notice in format_row_notices(counts):
        print_diagnostic(prefix + notice)


def _derive_monitor_name(file: Path) -> str:
    """Return a valid monitor name from the part of the file name before its first dot."""
    return re.sub(r"[^A-Za-z0-9_-]", "", file.name.partition(".")[0]).lstrip("_-")[:64] or "replay"


def _print_report(report: object, lines: Iterable[str], as_json: bool) -> None:
    text = json.dumps(report, indent=2) if as_json else "\n".join(map(escape_unprintable, lines))
    typer.echo(text)
