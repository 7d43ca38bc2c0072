"""Starts and measures the two comparison servers: the baseline and Evidently's collector."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from loadtest.speed.load import send_requests
from loadtest.speed.workloads import build_requests, draw_binary, draw_binary_columns
from loadtest.usage import measure_time
from tests.support.processes import find_free_ports, is_listening

SCRIPT_DIRECTORY = Path(__file__).parent
EVIDENTLY_VENV = SCRIPT_DIRECTORY.parents[1] / ".tools" / "evidently"
# Evidently 0.7.23 fails to import with pandas 3, and pandas 2 has no wheel for Python 3.15.
EVIDENTLY_PYTHON = "python3.14"
EVIDENTLY_REQUIREMENTS = ("evidently", "pandas<3")


def install_evidently():
    """Create Evidently's virtual environment if it is incomplete, and return its interpreter."""
    python, marker = EVIDENTLY_VENV / "bin" / "python", EVIDENTLY_VENV / ".installed"
    if not marker.exists():
        command = [EVIDENTLY_PYTHON, "-m", "venv", "--clear", EVIDENTLY_VENV]
        if not shutil.which(EVIDENTLY_PYTHON) or subprocess.run(command).returncode:
            sys.exit(
                f"The headline section needs a working {EVIDENTLY_PYTHON} on PATH for Evidently, "
                "whose pandas<3 has no wheel for later versions. Install it, or name only other "
                "sections."
            )
        pip_install = [python, "-m", "pip", "install", "--quiet", "--only-binary=pandas"]
        subprocess.run([*pip_install, *EVIDENTLY_REQUIREMENTS], check=True)
        marker.touch()
    return python


@contextmanager
def _run_server(python, script, *arguments):
    """Run `script` with a free port as its first argument, and yield its (pid, port)."""
    (port,) = find_free_ports(1)
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.Popen(
            [python, "-P", SCRIPT_DIRECTORY / script, str(port), *map(str, arguments)],
            cwd=directory,
            env=os.environ | {"DO_NOT_TRACK": "1"},
            stdout=subprocess.DEVNULL,
        )
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{script} exited with status {process.returncode}")
                time.sleep(0.1)
            yield process.pid, port
        finally:
            process.kill()
            process.wait()


def measure_baseline_rate(batch_size, batch_count, connection_count):
    """Return rows per CPU second."""
    requests = build_requests(draw_binary, "/{}", batch_size, batch_count)
    with _run_server(sys.executable, "baseline.py") as (pid, port):
        send_requests(port, requests[: batch_count // 10], connection_count)  # warm-up
        with measure_time(pid) as elapsed:
            send_requests(port, requests, connection_count)
    return batch_size * batch_count / elapsed.cpu_seconds


def measure_evidently_rate(batch_size, batch_count, connection_count):
    """Return rows per CPU second, including one report over all the rows."""
    requests = build_requests(
        _draw_evidently_rows, "/speed/{}", batch_size, batch_count, unwrap_single_row=False
    )
    with (
        _run_server(install_evidently(), "collector.py", batch_count) as (pid, port),
        measure_time(pid) as elapsed,
    ):
        send_requests(port, requests, connection_count)
        log_url = f"http://127.0.0.1:{port}/speed/logs"
        while not (events := httpx.get(log_url, timeout=600, trust_env=False).json()):
            time.sleep(0.5)
    if not events[0]["ok"]:
        raise RuntimeError(f"Evidently's report failed: {events[0]['error']}")
    return batch_size * batch_count / elapsed.cpu_seconds


def _draw_evidently_rows(rng, indexes):
    columns = draw_binary_columns(rng, indexes)
    ts, prob, outcome = columns["ts"], columns["prob"], columns["outcome"]
    return {"data": {"ts": ts, "prediction": prob, "target": outcome}}
