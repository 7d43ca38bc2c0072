"""The demo's servers: calibrant on a temporary data directory, and a webhook receiver."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread

from calibrant.errors import Unavailable
from calibrant.report import Notice

_READY_LOG_PREFIX = "Serving on "


@contextmanager
def run_webhook_receiver(notices: SimpleQueue[Notice]) -> Iterator[str]:
    """Yield the URL of an HTTP server that puts the body of each webhook in `notices`."""

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            notices.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def run_temporary_service(port: int, webhook_url: str) -> Iterator[str]:
    """Yield the URL of a `calibrant serve` subprocess.

    It inherits no `CALIBRANT_*` variables, which may point to a production store or receiver.
    """
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("CALIBRANT_")
    }
    command = [sys.executable, "-m", "calibrant", "serve"]
    with (
        TemporaryDirectory(prefix="calibrant-demo-") as data_directory,
        subprocess.Popen(
            [
                *command,
                f"--port={port}",
                f"--webhook={webhook_url}",
                f"--data-dir={data_directory}",
            ],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        assert process.stderr is not None
        try:
            url = _wait_for_url(process.stderr)
            # Drain stderr: the server would block on a full pipe.
            Thread(target=process.stderr.read, daemon=True).start()
            yield url
        finally:
            process.terminate()


def _wait_for_url(log_lines: Iterator[str]) -> str:
    """Return the URL that the server logs when ready, or raise its last line as `Unavailable`."""
    line = ""
    for line in log_lines:
        if _READY_LOG_PREFIX in line:
            return line.partition(_READY_LOG_PREFIX)[2].split()[0]
    raise Unavailable(
        f"the demo's server did not start: {line.removeprefix('calibrant: ').strip()}"
    )
