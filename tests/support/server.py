"""A real `calibrant serve` process on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx


class Server:
    """Use as a context manager, or call `start` and `stop`. A restart reuses the data and port.

    `flags` go to `calibrant serve`, and `env` is added to the environment. `http` is a client for
    `url` that sends the admin token, if `env` has one.
    """

    def __init__(self, data_dir, *flags, env=None, port=0):
        self.data_dir = Path(data_dir)
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.port = port
        self.process = None
        self.http = None
        self._log_file = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._log_file.close()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        """The combined stdout and stderr of all starts."""
        return Path(self._log_file.name).read_text()

    def start(self, timeout=180):
        """Return once the server is ready. Raise with its log if it exits or `timeout` passes."""
        log_offset = len(self.log)
        command = [sys.executable, "-m", "calibrant", "serve", "--port", str(self.port)]
        inherited_env = {k: v for k, v in os.environ.items() if not k.startswith("CALIBRANT_")}
        self.process = subprocess.Popen(
            [*command, "--data-dir", self.data_dir, *self.flags],
            env=inherited_env | self.env,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
        )
        deadline = time.monotonic() + timeout
        while not (ready_match := re.search(r"Serving on \S+:(\d+)", self.log[log_offset:])):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the server did not start:\n{self.log[log_offset:]}")
            time.sleep(0.02)
        self.port = int(ready_match[1])
        token = self.env.get("CALIBRANT_ADMIN_TOKEN")
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        return self

    def stop(self):
        """Shut down gracefully and return the exit status."""
        self.process.terminate()
        return self._wait_for_exit()

    def kill(self):
        self.process.kill()
        self._wait_for_exit()

    def _wait_for_exit(self):
        if self.http:
            self.http.close()
        return self.process.wait(60)
