"""One HTTP connection: uvicorn's httptools protocol, with what it has no public interface for.

That is a limit on headers, the bodies of requests with an `Upgrade` header, parse errors as
problem documents, and the state that timeouts need. tests/server/test_protocol.py covers each
undocumented member of `HttpToolsProtocol` that is used here.
"""

import asyncio
from enum import Enum, auto
from http import HTTPStatus
from time import monotonic
from typing import override

import uvicorn
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from calibrant.errors import Refusal
from calibrant.server.problems import HttpRefusal, build_problem_response
from calibrant.server.transport import LingeringTransport

#: Limits the request line plus the headers, and the trailers. httptools buffers without bound.
MAX_HEADER_BYTES = 64 * 2**10
#: The time allowed for a TLS handshake and a first byte, for headers, and for a pause in a body.
READ_TIMEOUT_SECONDS = 20.0
#: A body must average this many bytes a second. Its timeout is extended at that rate.
MIN_BODY_RATE = 1024
#: The time allowed between requests, and for a pause in reading a response. It exceeds the usual
#: idle timeouts of proxies, so they close first.
KEEP_ALIVE_SECONDS = 75.0
#: The key in a scope's `state` of the status that `reject_request` sent.
REJECTED_STATUS_KEY = "rejected_status"


class _ReadPhase(Enum):
    BEFORE_FIRST_REQUEST = auto()
    HEADERS = auto()
    BODY = auto()
    BETWEEN_REQUESTS = auto()


class HttpProtocol(HttpToolsProtocol):
    """`HttpServer` enforces the timeouts, so that a request needs no timer of its own.

    Attributes:
        last_progress_at: The monotonic time from which the current timeout runs.
        disconnected: Set when the connection is lost.
    """

    transport: LingeringTransport

    def __init__(self, config: uvicorn.Config, server_state: ServerState) -> None:
        super().__init__(config, server_state, app_state={})
        self.last_progress_at = monotonic()
        self.disconnected = asyncio.Event()
        self._phase = _ReadPhase.BEFORE_FIRST_REQUEST
        self._header_bytes = 0
        self._unanswered_count = 0
        self._unsent_bytes = 0
        self._refusal: Refusal | None = None

    @property
    def expires_at(self) -> float:
        """The monotonic time at which the connection times out, if `is_waiting_for_client`."""
        is_idle = self._phase is _ReadPhase.BETWEEN_REQUESTS
        return self.last_progress_at + (KEEP_ALIVE_SECONDS if is_idle else READ_TIMEOUT_SECONDS)

    @property
    def is_waiting_for_client(self) -> bool:
        return self.is_sending or not self._has_complete_request

    @property
    def is_sending(self) -> bool:
        """Whether part of a response was in the write buffer at `sample_write_progress`."""
        return self._unsent_bytes > 0

    @property
    def is_idle(self) -> bool:
        """Whether closing the connection would lose no part of a request or a response."""
        is_receiving = self._phase in (_ReadPhase.HEADERS, _ReadPhase.BODY)
        return not (is_receiving or self._unanswered_count or self.is_sending)

    @property
    def _has_complete_request(self) -> bool:
        """Whether a fully received request awaits its response."""
        return self._unanswered_count > (1 if self._phase is _ReadPhase.BODY else 0)

    def sample_write_progress(self) -> None:
        """Restart the timeout if the write buffer's size has changed since the last call."""
        if self.transport is None or self.disconnected.is_set():
            return
        if (unsent_bytes := self.transport.get_write_buffer_size()) != self._unsent_bytes:
            self._unsent_bytes, self.last_progress_at = unsent_bytes, monotonic()

    def reject_request(self, refusal: Refusal) -> None:
        """Answer a partly received request with `refusal`, if there is one, and close.

        The rest of that request is discarded, so the application never applies it. Earlier
        pipelined requests get their responses first.
        """
        self._refusal = refusal
        if self.transport is None or self._has_complete_request:  # None during a TLS handshake
            return
        if self._phase is _ReadPhase.HEADERS or self._unanswered_count:
            self.scope["state"][REJECTED_STATUS_KEY] = refusal.status
            self.transport.write(self._encode_refusal(refusal))
        self.transport.close()

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(LingeringTransport(transport))

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.disconnected.set()

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._refusal or self.transport.is_closing():
            return
        self._header_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            except HttpParserError:
                self.reject_request(HttpRefusal(400, "this is not a valid HTTP/1.1 request"))
                return
        if self._header_bytes > MAX_HEADER_BYTES:
            detail = f"the request's headers exceed the limit of {MAX_HEADER_BYTES // 2**10} KiB"
            self.reject_request(HttpRefusal(431, detail))

    @override
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._phase, self.last_progress_at = _ReadPhase.HEADERS, monotonic()
        self.transport.is_request_arriving = True

    @override
    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                raise HttpParserError("CONNECT is not supported")
            return
        super().on_headers_complete()
        # uvicorn would append a chunked body's trailers to the request's headers.
        self.headers = []
        self._phase, self._header_bytes = _ReadPhase.BODY, 0
        self._unanswered_count += 1
        self.transport.has_pipelined_requests = self._unanswered_count > 1

    @override
    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        # The rest of a body that is already refused does not extend the timeout.
        if self._unanswered_count:
            extended_time = self.last_progress_at + len(body) / MIN_BODY_RATE
            self.last_progress_at = min(extended_time, monotonic())

    @override
    def on_message_complete(self) -> None:
        if self._phase is _ReadPhase.BODY:
            super().on_message_complete()
            self._phase = _ReadPhase.BETWEEN_REQUESTS
            self.transport.is_request_arriving = False

    @override
    def on_response_complete(self) -> None:
        self.transport.flush_head()
        self._unanswered_count -= 1
        self.last_progress_at = monotonic()
        if self._unanswered_count == 1:
            self.transport.has_pipelined_requests = False
            self.transport.resume_reading()
        if self._refusal:
            self.reject_request(self._refusal)
        if self._unanswered_count:
            super().on_response_complete()  # Starts the next pipelined request.
        else:
            # uvicorn would also start a keep-alive timer, which `expires_at` replaces.
            self.flow.resume_reading()

    def _restart_without_upgrade(self) -> bytes:
        """Replace the parser, and return the request's head without its `Upgrade` header.

        A server may ignore that header (RFC 9110, section 7.8), but httptools then skips the body.
        """
        version = b"HTTP/" + self.parser.get_http_version().encode()
        request_line = b" ".join((self.parser.get_method(), self.url, version))
        header_lines = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        # As in uvicorn's own parser: input after a `Connection: close` request is no error.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([request_line, *header_lines, b"", b""])

    def _encode_refusal(self, refusal: Refusal) -> bytes:
        response = build_problem_response(refusal)
        headers = [*self.server_state.default_headers, *response.raw_headers]
        status_line = f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}".encode()
        header_lines = [*map(b": ".join, headers), b"connection: close"]
        return b"\r\n".join([status_line, *header_lines, b"", response.body])
