"""Signals and failures during and after startup, in a real process."""

import signal
import subprocess
import sys

import pytest

from tests.server.sockets import RawConnection, build_head
from tests.support.processes import find_free_ports, is_listening, wait_until

SCRIPT = """
import asyncio, signal, sys
from calibrant.runtime.service import MonitorService
from calibrant.cli import main

async def start(self):
    {start_statement}

async def stop(self):
    print("service stopped", flush=True)

MonitorService.start, MonitorService.stop = start, stop
main()
"""
SIGNAL_AFTER_STARTUP = (
    "asyncio.get_running_loop().call_later(0.2, signal.raise_signal, signal.SIGINT)"
)


def start_server_process(directory, start_statement, port=0):
    """Start a server whose service executes `start_statement` instead of starting."""
    script = SCRIPT.format(start_statement=start_statement)
    command = [sys.executable, "-c", script, "serve", "--port", str(port)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=directory, text=True, **pipes)


def test_sigint_after_startup_stops_the_service_and_exits_with_0(tmp_path):
    process = start_server_process(tmp_path, SIGNAL_AFTER_STARTUP)
    stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout) == (0, "service stopped\n"), stderr


@pytest.mark.parametrize("is_signalled", [True, False], ids=["SIGTERM", "failure"])
def test_request_that_waits_for_an_interrupted_startup_gets_503(tmp_path, is_signalled):
    [port] = find_free_ports(1)
    statement = "raise RuntimeError(await asyncio.to_thread(sys.stdin.readline))"
    with start_server_process(tmp_path, statement, port) as process:
        wait_until(lambda: is_listening(port), "the port")
        request = build_head("POST /v1/monitors/m/predictions", length=2) + b"[]"
        with RawConnection(port, build_head("GET /healthz") + request) as connection:
            assert connection.read_response().status == 200
            if is_signalled:
                process.terminate()
            else:
                print("startup failed", file=process.stdin, flush=True)
            response = connection.read_response()
        process.wait(60)
        stdout, stderr = process.communicate()
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    if is_signalled:
        assert (process.returncode, stdout, stderr) == (128 + signal.SIGTERM, "", "")
    else:
        assert stderr.strip().endswith("RuntimeError: startup failed")
