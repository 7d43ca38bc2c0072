"""Raw HTTP connections, and an `HttpServer` on a loopback port in a background thread."""

import asyncio
import http.client
import socket
import threading
from contextlib import contextmanager
from typing import NamedTuple

import uvloop

from calibrant.server.http_server import HttpServer


class RawResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class RawConnection:
    def __init__(self, port, data=b""):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")
        self.send_bytes = self.socket.sendall
        self.send_bytes(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def read_response(self):
        """Return the next response, or None if the server has closed the connection."""
        if not (status_line := self._file.readline()):
            return None
        headers = http.client.parse_headers(self._file)
        body = self._file.read(int(headers.get("content-length", 0)))
        return RawResponse(int(status_line.split()[1]), headers, body)


def build_head(target="POST /", *header_lines, length=None):
    """Return a request line for `target`, which is a method and a path, and the headers."""
    length_lines = [] if length is None else [f"content-length: {length}"]
    lines = [f"{target} HTTP/1.1", "host: localhost", *header_lines, *length_lines, "", ""]
    return "\r\n".join(lines).encode()


class ServerThread(NamedTuple):
    port: int
    server: HttpServer
    loop: asyncio.AbstractEventLoop

    def start_drain(self, *arguments):
        return asyncio.run_coroutine_threadsafe(
            self.server.drain_connections(*arguments), self.loop
        )


@contextmanager
def serve_in_thread(app, **options):
    async def run_server():
        server.start()
        await stopped.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, stopped = HttpServer(app, listener, **options), asyncio.Event()
        loop = uvloop.new_event_loop()
        thread = threading.Thread(
            target=lambda: asyncio.run(run_server(), loop_factory=lambda: loop), daemon=True
        )
        thread.start()
        try:
            yield ServerThread(listener.getsockname()[1], server, loop)
        finally:
            loop.call_soon_threadsafe(stopped.set)
            thread.join()
