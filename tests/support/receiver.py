"""A webhook receiver on loopback that records requests and returns configurable replies."""

import json
import threading
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

#: In place of a status: send no reply, and keep the connection open until `release_connections`.
HANG = "hang"


@dataclass(frozen=True)
class Attempt:
    path: str
    headers: dict
    body: bytes
    status: int | str

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """Returns each of `queued_replies` once, then always `default_reply`.

    A reply is a status, a pair of status and headers, or `HANG`.
    """

    def __init__(self, *queued_replies, default_reply=200, ssl_context=None):
        self.queued_replies = deque(queued_replies)
        self.default_reply = default_reply
        self.attempts = []
        self._attempt_recorded = threading.Condition()
        self._hang_released = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"
        if ssl_context:
            self._server.socket = ssl_context.wrap_socket(self._server.socket, server_side=True)
            self.url = self.url.replace("http://127.0.0.1", "https://localhost")
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.release_connections()
        self._server.shutdown()
        self._server.server_close()

    def release_connections(self):
        """Close the connections that `HANG` keeps open."""
        self._hang_released.set()

    @property
    def successful_attempts(self):
        """The attempts with a 2xx status, including duplicates."""
        return [each for each in self.attempts if each.status in range(200, 300)]

    @property
    def notices(self):
        """The bodies of the successful attempts, deduplicated by `webhook-id`."""
        bodies = {each.headers["webhook-id"]: each.json for each in self.successful_attempts}
        return list(bodies.values())

    def wait_until(self, condition, timeout=30):
        with self._attempt_recorded:
            is_met = self._attempt_recorded.wait_for(condition, timeout)
        assert is_met, f"timed out after {timeout} s with attempts {self.attempts}"

    def wait_for_notices(self, count=1, timeout=30):
        """Return the notices once there are at least `count`."""
        self.wait_until(lambda: len(self.notices) >= count, timeout)
        return self.notices

    def _record_attempt(self, path, headers, body):
        with self._attempt_recorded:
            reply = self.queued_replies.popleft() if self.queued_replies else self.default_reply
            status, reply_headers = reply if isinstance(reply, tuple) else (reply, {})
            self.attempts.append(Attempt(path, headers, body, status))
            self._attempt_recorded.notify_all()
        if status == HANG:
            self._hang_released.wait()
        return status, reply_headers


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, reply_headers = self.server.receiver._record_attempt(self.path, headers, body)
        if status != HANG:
            self.send_response(status)
            for name, value in {"content-length": "0", **reply_headers}.items():
                self.send_header(name, value)
            self.end_headers()

    def log_message(self, *_):
        pass
