"""The server's lifecycle: listen, start, serve, drain, stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack
from typing import Any

from calibrant.errors import Invalid
from calibrant.runtime.dispatcher import Dispatcher
from calibrant.runtime.service import SHUTDOWN_DETAIL, MonitorService
from calibrant.server.access import AccessControl
from calibrant.server.app import create_api
from calibrant.server.config import Config
from calibrant.server.http_server import HttpServer
from calibrant.server.middleware import RequestMiddleware
from calibrant.server.telemetry import Telemetry

if sys.platform == "win32":
    from asyncio import SelectorEventLoop as new_event_loop
else:
    from uvloop import new_event_loop

log = logging.getLogger(__name__)

#: A shorter token may be guessable, whatever the rate limit.
MIN_ADVISED_TOKEN_LENGTH = 16
#: How long a busy thread holds the GIL. One request reacquires the GIL about a dozen times.
GIL_SWITCH_INTERVAL_SECONDS = 0.0005


def run_server(config: Config) -> None:
    """Serve until SIGINT or SIGTERM. Raises a `Refusal` if the service cannot start."""
    config.validate_for_serving()
    _configure_logging(config)
    declarations = {name: settings or {} for name, settings in config.monitors.items()}
    service = MonitorService(config.location, declarations, config.max_memory)
    dispatcher = Dispatcher(service, config.all_receivers, is_shared=bool(config.nats))
    access, telemetry = AccessControl(config), Telemetry(dispatcher.receiver_workers)
    telemetry.register_memory_budget(service.memory)
    middleware = RequestMiddleware(
        create_api(service, access, telemetry), service, access, telemetry
    )

    async def serve_until_stopped() -> None:
        stop_signal = _watch_stop_signals()
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(_open_listener(config))
            server = HttpServer(
                middleware,
                listener,
                tls_cert=config.tls_cert,
                tls_key=config.tls_key,
                access_log=config.access_log,
            )
            # Serve before the service starts, so that /healthz responds while kernels compile.
            server.start()
            startup = asyncio.create_task(service.start())
            futures: list[asyncio.Future[Any]] = [startup, stop_signal]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if not startup.done():
                middleware.reject_requests(SHUTDOWN_DETAIL)
                await server.drain_connections()
                # There is no state to save, and compilation is not cancellable.
                os._exit(128 + stop_signal.result())
            if error := startup.exception():
                middleware.reject_requests("the service failed to start; see the server log")
                await server.drain_connections()
                raise error
            stack.push_async_callback(service.stop)
            dispatcher.start()
            stack.push_async_callback(dispatcher.stop)
            # Exclude the imported libraries' objects from full collections, which stall requests.
            gc.freeze()
            sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
            middleware.startup_finished.set()
            log.info("Serving on %s", _format_url(config, listener))
            await stop_signal
            await server.drain_connections(service.begin_shutdown)
        log.info("Stopped")

    asyncio.run(serve_until_stopped(), loop_factory=new_event_loop)


def _watch_stop_signals() -> asyncio.Future[int]:
    """Return a future of the number of the first SIGINT or SIGTERM. Later ones are ignored."""
    loop = asyncio.get_running_loop()
    stop_signal: asyncio.Future[int] = loop.create_future()

    def set_first_signal(signal_number: int) -> None:
        if not stop_signal.done():
            stop_signal.set_result(signal_number)

    # Unlike those of `loop.add_signal_handler`, this handler remains while the interpreter exits.
    def handle_signal(signal_number: int, _frame: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(set_first_signal, signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    return stop_signal


def _open_listener(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise Invalid(f"cannot listen on {config.host} port {config.port}: {reason}") from None


def _format_url(config: Config, listener: socket.socket) -> str:
    host = f"[{config.host}]" if ":" in config.host else config.host
    return f"{'https' if config.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"


def _configure_logging(config: Config) -> None:
    """Libraries stay at WARNING for any `log_level`: at INFO, httpx logs receivers' secret URLs."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("calibrant").setLevel(config.log_level.upper())
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    for role, token in config.tokens.items():
        if len(token) < MIN_ADVISED_TOKEN_LENGTH:
            log.warning("The %s token is short enough to guess: use `openssl rand -hex 32`", role)
    for receiver in config.all_receivers:
        if receiver.format == "standard" and receiver.secret is None:
            log.warning("Webhooks to %s are unsigned: set CALIBRANT_WEBHOOK_SECRET", receiver.name)
