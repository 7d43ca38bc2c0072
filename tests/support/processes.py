"""Utilities for tests and benchmarks that start other processes."""

import random
import socket
import subprocess
import sys
import time
from itertools import islice


def run_calibrant(*arguments, env=None, timeout=120):
    """Run the `calibrant` command and return its `CompletedProcess`, with output as text."""
    command = [sys.executable, "-m", "calibrant", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)


def wait_until(condition, description, timeout=60, interval=0.1):
    """Call `condition` every `interval` seconds until its result is truthy, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(interval)
    return result


def is_listening(port):
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex(("127.0.0.1", port)) == 0


def find_free_ports(count):
    """Return `count` unused loopback ports.

    They are below the ephemeral range, so no outgoing connection takes one while its server is
    down.
    """
    candidates = random.sample(range(10_000, 32_000), 10 * count)
    return list(islice((port for port in candidates if not is_listening(port)), count))
