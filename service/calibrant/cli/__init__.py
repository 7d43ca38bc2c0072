"""The `calibrant` command. Command modules import their dependencies lazily, so --help is fast."""

import sys
from collections.abc import Callable
from typing import Annotated
lazy from importlib import metadata

import typer

from calibrant.cli.backup import back_up_store, restore_store
from calibrant.cli.demo import run_demo
from calibrant.cli.prediction_logs import fit_file, replay_file, send_file
from calibrant.cli.serve import check_config, run_service, send_test_alerts
from calibrant.cli.terminal import print_diagnostic
from calibrant.errors import Refusal

_COMMANDS: dict[str, Callable[..., None]] = {
    "serve": run_service,
    "replay": replay_file,
    "fit": fit_file,
    "send": send_file,
    "demo": run_demo,
    "check": check_config,
    "test-webhook": send_test_alerts,
    "backup": back_up_store,
    "restore": restore_store,
}

app = typer.Typer(
    help="A streaming calibration monitor for production sensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"calibrant {metadata.version('calibrant')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. A `Refusal` or `OSError` prints one line and exits with status 2."""
    try:
        app(prog_name="calibrant")
    except Refusal as refusal:
        _exit_with_error(str(refusal))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _exit_with_error(message: str) -> None:
    print_diagnostic(message)
    sys.exit(2)
