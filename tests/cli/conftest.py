import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from calibrant.cli import main


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_cli(command, expected_status=0, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["calibrant", *command.split(" ")])
        file = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(file))
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output.err
        return json.loads(output.out) if "--json" in command else output

    return run_cli


@pytest.fixture
def log(tmp_path):
    """Write log.csv, whose logits are twice the true ones, and return its rows."""
    rng = np.random.default_rng(0)
    logit = rng.normal(0, 2, 8_000)
    outcome = (rng.random(len(logit)) < expit(logit)).astype(int)
    frame = pd.DataFrame({"ts": 1.7e9 + np.arange(8_000), "logit": 2 * logit, "outcome": outcome})
    frame.to_csv(tmp_path / "log.csv", index=False)
    return frame
