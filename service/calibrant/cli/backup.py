"""The commands that copy a store: backup and restore."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer

from calibrant.cli.options import declare_option
from calibrant.cli.paths import validate_output_path
from calibrant.errors import Unavailable
lazy from calibrant.runtime import backup
lazy from calibrant.server.config import Config
lazy from calibrant.store import StoreLocation
lazy from calibrant.store.sqlite import FILE_NAME

DataDirOption = Annotated[Path | None, declare_option("Default calibrant-data.")]
ConfigOption = Annotated[Path | None, declare_option("The service's config file.")]
NatsOption = Annotated[
    str | None,
    declare_option(
        "Use a cluster. Its credentials and TLS files come from environment variables or --config.",
        metavar="URL,..",
    ),
]


def back_up_store(
    out: Annotated[Path, typer.Argument(help="The file to write, or to replace.")],
    data_dir: DataDirOption = None,
    config: ConfigOption = None,
    nats: NatsOption = None,
) -> None:
    """Copy every monitor to one file. The service may be running."""
    location = _resolve_location(config, data_dir, nats)
    config_path = config or os.environ.get("CALIBRANT_CONFIG")
    store_paths = location.data_dir.glob(f"{FILE_NAME}*")
    validate_output_path(out, [Path(config_path) if config_path else None, *store_paths])
    result = asyncio.run(backup.create_backup(location, out))
    typer.echo(f"Backed up {_format_monitor_count(result.monitor_count)} to {out}.")
    if result.errors:
        omitted = "; ".join(f"{name} ({error})" for name, error in result.errors.items())
        raise Unavailable(f"the backup omits the monitors in the error state: {omitted}")


def restore_store(
    source: Annotated[Path, typer.Argument(help="A file from `calibrant backup`.", metavar="IN")],
    data_dir: DataDirOption = None,
    config: ConfigOption = None,
    nats: NatsOption = None,
    replaces: Annotated[
        Path | None,
        declare_option(
            "The data directory whose open pages to resolve. Default: the backup's own.",
            metavar="DIR",
        ),
    ] = None,
) -> None:
    """Copy a backup into an empty data directory or cluster. Start the service afterwards."""
    location = _resolve_location(config, data_dir, nats)
    result = asyncio.run(backup.restore_backup(source, location, replaces))
    destination = "the cluster" if location.nats else location.data_dir
    typer.echo(f"Restored {_format_monitor_count(result.monitor_count)} into {destination}.")
    if result.replaced_directory:
        typer.echo(
            f"Alerts of {result.replaced_directory} that the backup does not track, and that will "
            f"be resolved at their receivers: {result.resolved_count:,}."
        )
    else:
        typer.echo("No replaced store was read, so pages opened since the backup are unknown.")


def _resolve_location(
    config: Path | None, data_dir: Path | None, nats: str | None
) -> StoreLocation:
    location = Config.load(config, data_dir=data_dir, nats=nats).location
    # --data-dir overrides a cluster that is set in the environment or the config file.
    return replace(location, nats=()) if data_dir and not nats else location


def _format_monitor_count(count: int) -> str:
    return "1 monitor" if count == 1 else f"{count:,} monitors"
