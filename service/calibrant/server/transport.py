"""The transport that uvicorn writes responses to."""

import asyncio
import re
from typing import Any, override

_LARGE_WRITE_BYTES = 64 * 2**10
_FINAL_STATUS_LINE = re.compile(rb"HTTP/1\.1 [2-5]")


class LingeringTransport(asyncio.Transport):
    """Wraps a socket's transport, so that closing it does not destroy the last response.

    Closing a socket with unread input resets the connection, and a client that is still sending
    then never reads the response. So `close` only ends the output while a request is arriving
    (RFC 9112, section 9.6). The client's own close, or a timeout, then ends the connection.

    Attributes:
        is_request_arriving: Whether a request has begun, and is not yet received in full.
        has_pipelined_requests: While true, reading stays paused, which bounds their number.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_request_arriving = False
        self.has_pipelined_requests = False
        self._transport = transport
        self._is_closing = False
        self._unsent_head = b""

    def flush_head(self) -> None:
        """Send a response's head that no body has followed."""
        if self._unsent_head:
            self.write(b"")

    @override
    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Delay a response's head until its body, which saves a system call and a packet."""
        # uvicorn writes the responses to pipelined requests even after a disconnect.
        if self._is_closing or self._transport.is_closing():
            return
        if self._unsent_head:
            data, self._unsent_head = self._unsent_head + data, b""
        elif len(data) <= _LARGE_WRITE_BYTES and _FINAL_STATUS_LINE.match(data):
            self._unsent_head = bytes(data)
            return
        if len(data) > _LARGE_WRITE_BYTES:
            # A TLS transport passes a whole write to the socket's transport, and then reports an
            # empty buffer. It keeps a second write until the first is sent.
            self._transport.write(memoryview(data)[:-1])
            data = data[-1:]
        self._transport.write(data)

    @override
    def close(self) -> None:
        if self.is_closing():
            return
        self.flush_head()
        self._is_closing = True
        if not self.is_request_arriving:
            self._transport.close()
            return
        self._transport.resume_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()

    @override
    def is_closing(self) -> bool:
        return self._is_closing or self._transport.is_closing()

    @override
    def pause_reading(self) -> None:
        if not self.is_closing():
            self._transport.pause_reading()

    @override
    def resume_reading(self) -> None:
        if not (self.has_pipelined_requests or self.is_closing()):
            self._transport.resume_reading()

    @override
    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    @override
    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)
