"""How the commands take several files and standard input, and that they overwrite none."""

import gzip
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from calibrant.formats import files


@pytest.mark.parametrize(
    "arguments",
    [
        "log.csv --html log.csv",
        "log.csv --html parts/../log.csv",
        "log.csv --html symlink.html",
        "symlink.html --html log.csv",
        "log.csv --html hard_link.html",
        "other.csv log.csv --html log.csv",
        "other.csv --outcomes log.csv --html log.csv",
        "other.csv --calibration log.csv --html log.csv",
        "parts --html parts/part-0.csv",
        "parts --html parts/report.html",
        "parts --html log.csv",
        "- --html log.csv",
    ],
)
def test_html_never_overwrites_an_input(run_cli, arguments):
    content = "prob,outcome\n0.5,1\n"
    Path("parts").mkdir()
    for name in ("log.csv", "other.csv"):
        Path(name).write_text(content)
    Path("symlink.html").symlink_to("log.csv")
    Path("hard_link.html").hardlink_to("log.csv")
    Path("parts/part-0.csv").symlink_to("../log.csv")
    with Path("log.csv").open("rb") as stdin:
        error = run_cli(f"replay {arguments}", 2, stdin).err
    assert "choose another path" in error
    assert Path("log.csv").read_text() == content


@pytest.mark.parametrize("command", ["replay", "fit"])
def test_pieces_give_the_result_of_one_file(run_cli, command):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(900, 3)).round(3), columns=["logit_b", "logit_a", "logit_c"]
    )
    frame = frame.assign(
        ts=1_700_000_000 + np.arange(900) // 7, outcome=rng.choice(list("abc"), 900)
    )
    frame.to_csv("log.csv", index=False)
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    frame[:300].to_csv("parts/z.csv", index=False)
    frame[300:600][frame.columns[::-1]].to_parquet("parts/y.parquet", index=False)
    frame[600:].to_json("parts/x.jsonl", orient="records", lines=True)
    frame[:0].to_csv("parts/w.csv", index=False)
    os.mkfifo("pipe")
    content = Path("log.csv").read_bytes()
    threading.Thread(target=Path("pipe").write_bytes, args=(content,), daemon=True).start()

    def run_command(arguments, stdin=b""):
        return run_cli(f"{command} {arguments} --json", stdin=stdin) | {"name": None}

    expected = run_command("log.csv")
    assert run_command("-", gzip.compress(content)) == expected
    assert run_command("pipe") == expected
    assert run_command("parts") == expected
    assert run_command("parts parts/z.csv") == expected
    assert (
        run_command("parts/y.parquet - parts/z.csv", Path("parts/x.jsonl").read_bytes()) == expected
    )


def test_standard_input_is_named_in_errors_and_read_once(run_cli):
    assert "standard input: row 0" in run_cli("replay -", 2, b"prob\n7\n").err
    assert "only once" in run_cli("replay - --outcomes -", 2, b"prob\n0.5\n").err


def test_day_first_dates_are_decided_by_a_later_chunk_or_file(run_cli):
    times = pd.date_range("2024-03-01", periods=45_000, freq="24s")
    frame = pd.DataFrame({"ts": times, "prob": 0.123456789, "outcome": 1})
    frame.to_parquet("log.parquet")
    expected = run_cli("replay log.parquet --json")
    frame["ts"] = times.strftime("%d/%m/%Y %H:%M:%S")
    frame.to_csv("log.csv", index=False)
    assert Path("log.csv").read_text().index("13/03") > files.CHUNK_BYTES
    assert run_cli("replay log.csv --json") == expected
    Path("log").mkdir()
    for day, rows in frame.groupby(times.day):
        rows.to_csv(f"log/{day}.csv", index=False)
    assert run_cli("replay log --json") == expected


def test_column_can_be_switched_off(run_cli, log):
    expected = run_cli("replay log.csv --json")["total"]
    log.assign(event="prediction").to_csv("log.csv", index=False)
    assert run_cli("replay log.csv --set columns.event=null --json")["total"] == expected
