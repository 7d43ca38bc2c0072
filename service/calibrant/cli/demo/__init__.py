"""`calibrant demo`: a temporary server, two data sources, and a drift to detect and correct."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

lazy from calibrant.cli.demo.scenario import run_scenario


def run_demo(
    port: Annotated[
        int, typer.Option(min=0, max=65_535, help="The dashboard's port; 0 picks a free one.")
    ] = 8000,
    fast: Annotated[
        bool, typer.Option("--fast", help="Run without pauses, and stop after the repair.")
    ] = False,
) -> None:
    """Simulate a sensor drift, its alert and its repair."""
    # Handle SIGTERM as Ctrl-C, so that it also stops the server and removes its data directory.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_scenario(port, fast=fast)
