"""The commands that read the service's configuration: serve, check and test-webhook."""

import os
from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer

from calibrant.cli.options import declare_option
from calibrant.errors import Invalid
lazy from calibrant.notify.synthetic_alert import send_test_alert
lazy from calibrant.server.config import Config
lazy from calibrant.server.run import run_server

ConfigOption = Annotated[
    Path | None, declare_option("A YAML file of settings, monitors and receivers.")
]
WebhookOption = Annotated[
    list[str] | None, declare_option("Send alerts here. May be repeated.", metavar="URL")
]


def run_service(
    host: Annotated[str | None, declare_option("Default 127.0.0.1. Others need tokens.")] = None,
    port: Annotated[int | None, declare_option("Default 8000. 0 picks a free one.")] = None,
    data_dir: Annotated[Path | None, declare_option("Default calibrant-data.")] = None,
    config: ConfigOption = None,
    webhook: WebhookOption = None,
    tls_cert: Annotated[
        Path | None, declare_option("Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[Path | None, declare_option("The key of --tls-cert.")] = None,
    log_level: Annotated[str | None, declare_option("debug, info, warning or error.")] = None,
    access_log: Annotated[bool | None, declare_option("Log every request. Off by default.")] = None,
    max_memory: Annotated[
        str | None, declare_option("The memory budget. Default 3.5GiB.", metavar="SIZE")
    ] = None,
    nats: Annotated[
        str | None, declare_option("Keep the journal on NATS JetStream.", metavar="URL,..")
    ] = None,
    nats_creds: Annotated[Path | None, declare_option("A NATS credentials file.")] = None,
    nats_ca: Annotated[
        Path | None, declare_option("The CA that signed NATS's certificate.")
    ] = None,
    nats_cert: Annotated[Path | None, declare_option("A client certificate for NATS.")] = None,
    nats_key: Annotated[Path | None, declare_option("The key of --nats-cert.")] = None,
) -> None:
    """Run the service.

    Each option is also an environment variable (CALIBRANT_DATA_DIR) and a key of the config file
    (data_dir). Secrets come from CALIBRANT_ADMIN_TOKEN, CALIBRANT_INGEST_TOKEN,
    CALIBRANT_READ_TOKEN and CALIBRANT_WEBHOOK_SECRET; add _FILE to a name to give a path instead.
    """
    options = dict(locals())
    # Read when numpy is imported. BLAS threads would let one fit occupy every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Validate first, so that an invalid config fails before `run_server` imports the whole server.
    service_config = Config.load(options.pop("config"), **options)
    run_server(service_config)


def check_config(config: Annotated[Path, typer.Argument(help="The YAML file to check.")]) -> None:
    """Check a config file and the CALIBRANT_* variables as serve would, and start nothing."""
    service_config = Config.load(config)
    service_config.validate_for_serving()
    summary = {
        "address": [f"{service_config.host} port {service_config.port}"],
        "storage": ["NATS JetStream" if service_config.nats else str(service_config.data_dir)],
        "tokens": list(service_config.tokens),
        "monitors": list(service_config.monitors),
        "receivers": [
            f"{receiver.name} ({receiver.format})" for receiver in service_config.all_receivers
        ],
    }
    typer.echo(f"{config} is valid.")
    for label, values in summary.items():
        typer.echo(f"  {label:<10} {', '.join(values) or 'none'}")


def send_test_alerts(
    config: ConfigOption = None,
    webhook: WebhookOption = None,
    receiver_name: Annotated[
        str | None, declare_option("Test only this receiver.", "--receiver", metavar="NAME")
    ] = None,
) -> None:
    """Send each receiver a test alert and then its resolution. This pages, as a real one would."""
    receivers = Config.load(config, webhook=webhook).all_receivers
    if not receivers:
        raise Invalid("no receivers are configured: pass --webhook or --config")
    selected = [receiver for receiver in receivers if receiver_name in (None, receiver.name)]
    if not selected:
        # `receiver_name` is not echoed: it may be a mistakenly passed webhook URL, a secret.
        names = ", ".join(receiver.name for receiver in receivers)
        raise Invalid(f"--receiver must be one of {names}")
    results = set()
    for receiver in selected:
        attempt = asyncio.run(send_test_alert(receiver))
        results.add(attempt.result)
        typer.echo(f"{receiver.name}: {attempt.result} ({attempt.reason})")
    if results != {"delivered"}:
        raise typer.Exit(1)
