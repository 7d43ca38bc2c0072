"""Accepts connections, limits their number, times them out, and drains them at shutdown.

This replaces `uvicorn.Server`, which accepts without limit, cannot end a TLS handshake early, and
answers 500 to the requests that outlast a shutdown.
"""

import asyncio
import heapq
import socket
import sys
from collections.abc import Callable
from email.utils import formatdate
from itertools import islice
from operator import attrgetter
from pathlib import Path
from time import monotonic
lazy import resource

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from calibrant.errors import Refusal, Unavailable
from calibrant.runtime.service import SHUTDOWN_DETAIL
from calibrant.server.problems import HttpRefusal
from calibrant.server.protocol import HttpProtocol

#: The time that requests in progress have at shutdown, before those not yet started get a 503.
DRAIN_TIMEOUT_SECONDS = 5.0
#: The time that a client then has to read its last response.
LINGER_SECONDS = 2.0
#: The file descriptors that connections leave for the store, webhooks and static files.
RESERVED_DESCRIPTORS = 256
#: A connection is not closed early within this time of its last progress, since its next request
#: may already be in transit.
_MIN_IDLE_SECONDS = 0.5
_SWEEP_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.05
_LISTEN_BACKLOG = 2048
_ACCEPT_BATCH_SIZE = 32
#: The soft limit is raised to this, which is the most that macOS allows.
_TARGET_DESCRIPTOR_LIMIT = 10_240

_REQUEST_TIMEOUT = HttpRefusal(408, "the request arrived too slowly; send it again")
_STOPPING = Unavailable(SHUTDOWN_DETAIL)


class HttpServer:
    """Serves `app` on `listener` from `start` until `drain_connections`."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        *,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        access_log: bool = False,
    ) -> None:
        self._config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=access_log,
            proxy_headers=False,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
        )
        self._config.load()
        self._listener = listener
        self._state = ServerState()
        #: Cancelling a connection's task aborts the connection.
        self._connections: dict[HttpProtocol, asyncio.Task[None]] = {}

    def start(self) -> None:
        _raise_descriptor_limit()
        self._loop = asyncio.get_running_loop()
        self._sweep_task = asyncio.Task(self._run_sweep_loop(), loop=self._loop, eager_start=True)
        self._listener.setblocking(False)
        self._listener.listen(_LISTEN_BACKLOG)
        self._resume_accepting()

    async def drain_connections(
        self, reject_waiting_requests: Callable[[], None] = lambda: None
    ) -> None:
        """Close the port, and return when every request has had its response.

        `reject_waiting_requests` is called after at most `DRAIN_TIMEOUT_SECONDS`. It must make the
        application answer the requests that it has not started. None is ever cancelled.
        """
        self._loop.remove_reader(self._listener)
        # Closing the listener would reset the connections in its backlog.
        self._accept_connections(_get_connection_limit() - len(self._connections))
        self._listener.close()

        deadline = monotonic() + DRAIN_TIMEOUT_SECONDS
        while self._connections and monotonic() < deadline:
            for connection in self._list_waiting_connections(_MIN_IDLE_SECONDS):
                if connection.is_idle:
                    self._abort_connection(connection, _STOPPING)
            for connection in self._connections:
                connection.retire(within=0)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

        reject_waiting_requests()
        lingering_since: dict[HttpProtocol, float] = {}
        while self._connections or self._state.tasks:
            for connection in self._list_waiting_connections(0):
                if not connection.is_sending:
                    connection.reject_request(_STOPPING)
                if (
                    monotonic()
                    > lingering_since.setdefault(connection, monotonic()) + LINGER_SECONDS
                ):
                    self._abort_connection(connection, _STOPPING)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        self._sweep_task.cancel()

    def _resume_accepting(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._handle_pending_connections)

    def _handle_pending_connections(self) -> None:
        free_count = _get_connection_limit() - len(self._connections)
        if free_count <= 0 or not self._accept_connections(min(free_count, _ACCEPT_BATCH_SIZE)):
            self._evict_connections()

    def _accept_connections(self, max_count: int) -> bool:
        """Accept up to `max_count`. Return False if the process is out of descriptors or memory."""
        for _ in range(max_count):
            try:
                client_socket, _ = self._listener.accept()
            except BlockingIOError, ConnectionError:
                break
            except OSError:
                return False
            self._add_connection(client_socket)
        return True

    def _add_connection(self, client_socket: socket.socket) -> None:
        connection = HttpProtocol(self._config, self._state)
        coroutine = self._serve_connection(connection, client_socket)
        task = asyncio.Task(coroutine, loop=self._loop, eager_start=True)
        self._connections[connection] = task
        task.add_done_callback(lambda _: self._connections.pop(connection))

    async def _serve_connection(
        self, connection: HttpProtocol, client_socket: socket.socket
    ) -> None:
        try:
            transport, _ = await self._loop.connect_accepted_socket(
                lambda: connection, client_socket, ssl=self._config.ssl
            )
        except OSError:  # The TLS handshake failed.
            return
        try:
            await connection.disconnected.wait()
        except asyncio.CancelledError:
            transport.abort()
            raise

    def _evict_connections(self) -> None:
        """Free an eighth of the connections, while new ones wait in the listener's backlog.

        Those nearest to their timeout are closed. If too few are waiting for their clients, the
        oldest connections close after their next response.
        """
        self._loop.remove_reader(self._listener)
        self._loop.call_later(_POLL_INTERVAL_SECONDS, self._resume_accepting)
        count = len(self._connections) // 8 + 1
        candidates = self._list_waiting_connections(_MIN_IDLE_SECONDS)
        for connection in heapq.nsmallest(count, candidates, key=attrgetter("expires_at")):
            self._abort_connection(connection, _REQUEST_TIMEOUT)
        for connection in islice(self._connections, max(count - len(candidates), 0)):
            connection.retire(within=0)

    async def _run_sweep_loop(self) -> None:
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            now = monotonic()
            for connection in self._list_waiting_connections(0):
                if connection.expires_at < now:
                    self._abort_connection(connection, _REQUEST_TIMEOUT)
            await asyncio.sleep(_SWEEP_INTERVAL_SECONDS)

    def _list_waiting_connections(self, min_seconds: float) -> list[HttpProtocol]:
        """Return the connections whose client has made no progress for `min_seconds`."""
        for connection in self._connections:
            connection.sample_write_progress()
        cutoff = monotonic() - min_seconds
        return [
            connection
            for connection in self._connections
            if connection.is_waiting_for_client and connection.last_progress_at <= cutoff
        ]

    def _abort_connection(self, connection: HttpProtocol, refusal: Refusal) -> None:
        connection.reject_request(refusal)
        self._connections[connection].cancel()


def _get_connection_limit() -> int:
    if sys.platform == "win32":
        return 500  # `select` takes 512 sockets.
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(descriptor_limit - RESERVED_DESCRIPTORS, descriptor_limit // 2)


def _raise_descriptor_limit() -> None:
    if sys.platform == "win32":
        return
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(hard_limit, _TARGET_DESCRIPTOR_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
