"""`calibrant demo` as a subprocess."""

import os
import re
import socket

import pytest

from tests.support.processes import run_calibrant
from tests.support.receiver import Receiver


def run_demo(*flags, **env):
    env = os.environ | {"COLUMNS": "400"} | env
    return run_calibrant("demo", "--fast", *flags, env=env, timeout=240)


def test_demo_fires_and_resolves_alert_and_ignores_user_config(tmp_path):
    with Receiver() as receiver:
        result = run_demo(
            "--port=0",
            TMPDIR=str(tmp_path),
            CALIBRANT_DATA_DIR=str(tmp_path / "real"),
            CALIBRANT_WEBHOOK=receiver.url,
            CALIBRANT_ADMIN_TOKEN="real",
        )
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r'"source": "(.*)"', result.stdout)) == {"pump-17"}
    assert '"overall": false' in result.stdout
    assert float(re.search(r"logits by ([\d.]+)", result.stdout)[1]) == pytest.approx(2, rel=0.1)
    assert result.stdout.index("alert.firing") < result.stdout.index("alert.resolved")
    assert not receiver.attempts
    assert not list(tmp_path.iterdir())


def test_port_in_use_gives_one_line_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_demo(f"--port={listener.getsockname()[1]}")
    assert result.returncode == 2
    assert "in use" in result.stderr
    assert len(result.stderr.splitlines()) == 1
