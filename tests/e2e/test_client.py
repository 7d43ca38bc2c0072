"""The Python client and `calibrant send` against a real server."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from calibrant import Client, Monitor, Undelivered
from calibrant.errors import Busy, Invalid, Unavailable
from tests.support.processes import run_calibrant
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as server:
        yield server


def test_large_arrays_and_single_rows_are_all_delivered(server):
    prob = np.full(250_000, 0.25)
    with Client("arrays", server.url) as client:
        client.predictions(prob=prob, outcome=0)
        prob[:] = 7  # the client must have copied the array
        for n in range(300):
            client.predictions(prob=0.25, id=n)
            client.outcomes(id=n, outcome=False)
        total = client.report()["total"]
    assert (total["n"], total["brier"]) == (250_300, 0.0625)


def test_invalid_row_is_reported_and_valid_rows_are_delivered(server, caplog):
    with Client("bad", server.url) as client:
        for prob in (0.5, 7, 0.5):
            client.predictions(prob=prob)
        with pytest.raises(Undelivered, match="column 'prob'") as error_info:
            client.flush()
        assert (error_info.value.rows, client.report()["counts"]["predictions"]) == (1, 2)
        assert "1 row was not taken" in caplog.text
        with pytest.raises(Invalid, match="row 1, column 'prob'"):
            client.answer(prob=[0.5, 7])


@pytest.mark.parametrize("row_count", [2, 50])
def test_batching_does_not_change_what_columns_mean(server, row_count):
    with Client(f"merged-{row_count}", server.url, linger=60) as client:
        client.configure(classes=["ok", "fall"])
        for names in ("ab", "xy"):  # matched to the classes by position
            probs = pd.DataFrame([[0.3, 0.7]] * row_count, columns=list(names))
            client.predictions(probs=probs, outcome="fall")
        client.flush()
        index = pd.date_range("2024-03-01", periods=row_count)
        client.predictions(pd.DataFrame({"prob": 0.7}, index))
        client.predictions(prob=0.7, ts=pd.date_range("2025-03-01", periods=row_count))
        client.outcomes(ts="2024-03-02", outcome="fall")
        client.end_events()
        total = client.report()["total"]
    assert (total["n"], total["brier"]) == (2 * row_count + 1, pytest.approx(0.09))


@pytest.fixture(params=["Monitor", "Client"])
def monitor(request, server):
    if request.param == "Monitor":
        yield Monitor()
    else:
        with Client(request.node.originalname, server.url) as client:
            yield client


def test_row_numbers_whose_times_disagree_are_conflicts(monitor):
    monitor.predictions(id=[1, 2], ts=["2024-03-01", "2024-03-02"], prob=0.7)
    monitor.outcomes(id=[1, 2], ts=["2024-03-02", "2024-03-03"], outcome=1)
    counts = monitor.report()["counts"]
    assert (counts["scored"], counts["conflicts"]) == (0, 2)


def test_horizons_of_one_ts_with_different_outcomes_conflict(monitor):
    monitor.predictions(ts="2024-03-01", horizon=[1, 2], point=5, outcome=[5, 8])
    assert monitor.report()["counts"]["conflicts"] == 1


def test_outcomes_at_other_times_than_every_forecast_raise_an_alert(monitor):
    monitor.predictions(ts=pd.date_range("2024-01-31", periods=12, freq="ME"), point=5)
    monitor.outcomes(ts=pd.date_range("2024-01-01", periods=12, freq="MS"), outcome=5)
    monitor.end_events()
    report = monitor.report()
    assert (report["state"], report["alerts"][0]["kind"]) == ("firing", "unscored")


def test_logits_that_are_far_too_large_are_fitted(monitor):
    rng = np.random.default_rng(0)
    logit = rng.normal(0, 2, 3_000)
    fit = monitor.fit(logit=40 * logit, outcome=rng.logistic(size=3_000) < logit, method="platt")
    assert fit["calibration"]["curve"]["slope"] == pytest.approx([1 / 40], rel=0.1)


def test_configure_answer_fit_and_deploy(server):
    with Client("repair", server.url) as client:
        client.configure(classes=["ok", "fall"])
        client.configure(temperature=2)
        assert client.answer(probs=[0.9, 0.1])[0]["probs"] == pytest.approx([0.75, 0.25])
        labelled = {"logit": np.full(400, 2.0), "outcome": np.resize([1, 1, 1, 0], 400)}
        assert client.fit(labelled)["temperature"] == pytest.approx(1.8205, abs=1e-3)
        client.deploy(temperature=0.5)  # a fit is deployed only if it is clearly better
        assert client.fit(labelled, deploy=True, method="temperature")["deployed"]
        client.deploy(temperature=3)
        assert client.calibration()["temperature"] == 3


def test_retry_after_lost_reply_is_idempotent(server):
    class ReplyDroppingHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {name: self.headers[name] for name in ("Content-Type", "Idempotency-Key")}
            replies.append(server.http.post(self.path, content=body, headers=headers))
            if len(replies) > 2:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(replies[-1].content)

    replies = []
    with HTTPServer(("127.0.0.1", 0), ReplyDroppingHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        with Client("lost", f"http://127.0.0.1:{proxy.server_port}") as client:
            client.predictions(prob=[0.1, 0.2])
        proxy.shutdown()
    assert len(replies) == 3
    assert server.http.get("/v1/monitors/lost").json()["counts"]["predictions"] == 2


def test_rows_are_buffered_or_reported_undelivered_during_outage(server):
    server.kill()
    try:
        default_client = Client("outage", server.url)
        default_client.predictions(prob=[0.1, 0.2, 0.3])
        limited_client = Client("outage", server.url, timeout=0.1, max_buffer=100)
        limited_client.predictions(prob=np.zeros(50))
        with pytest.raises(Busy):
            limited_client.predictions(prob=0.5)
        with pytest.raises(Unavailable, match="50 rows are still waiting"):
            limited_client.flush()
        with pytest.raises(Undelivered, match="50 rows were not taken"):
            limited_client.close()
    finally:
        server.start()
    with default_client:
        assert default_client.report()["counts"]["predictions"] == 3


def test_buffer_is_flushed_at_interpreter_exit(server):
    script = f"import calibrant; calibrant.Client('exit', '{server.url}').predictions(prob=0.5)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert server.http.get("/v1/monitors/exit").json()["counts"]["predictions"] == 1


def test_send_and_replay_give_equal_reports(server, tmp_path):
    rng = np.random.default_rng(0)
    steps = rng.permutation(3_000)
    log = pd.DataFrame(rng.normal(size=(3_000, 3)), columns=["logit_3", "logit_1", "logit_2"])
    log = log.assign(when=1.7e9 + steps, event=steps // 3, outcome=steps // 3 % 3 + 1)
    log.to_csv(path := tmp_path / "log.csv", index=False)
    options = ["--set", "columns.ts=when", "--set", "temperature=2"]

    result = run_calibrant("send", path, "--monitor", "log", "--url", server.url, *options)
    assert result.stdout == "Sent to log: 3,000 accepted.\n", result.stderr
    served = server.http.get("/v1/monitors/log").json()
    replayed = json.loads(run_calibrant("replay", path, "--json", *options).stdout)
    for part in ("settings", "counts", "window", "total", "span", "conformal"):
        assert served[part] == replayed[part]


def test_send_validates_whole_file_before_sending(server, tmp_path):
    (path := tmp_path / "log.csv").write_text("prob\n" + "0.5\n" * 400_000 + "7\n")
    result = run_calibrant("send", path, "--monitor", "untouched", "--url", server.url)
    assert (result.returncode, "line 400002" in result.stderr) == (2, True)
    assert server.http.get("/v1/monitors/untouched").status_code == 404


def test_send_without_token_names_environment_variable(tmp_path):
    with Server(tmp_path, env={"CALIBRANT_ADMIN_TOKEN": "a" * 32}) as server_with_token:
        result = run_calibrant("send", "log.csv", "--monitor", "m", "--url", server_with_token.url)
    assert (result.returncode, "set CALIBRANT_TOKEN" in result.stderr) == (2, True)


def test_send_prints_rejection_once(tmp_path):
    (path := tmp_path / "log.csv").write_text("prob\n0.5\n")
    with Server(tmp_path / "data", env={"CALIBRANT_READ_TOKEN": "r" * 32}) as server_with_token:
        command = ("send", path, "--monitor", "m", "--url", server_with_token.url)
        result = run_calibrant(*command, env=os.environ | {"CALIBRANT_TOKEN": "r" * 32})
    assert (result.returncode, result.stderr.count("requires the ingest or admin token")) == (2, 1)


def test_send_with_ingest_token_counts_a_filled_in_file_once(tmp_path):
    tokens = {"CALIBRANT_ADMIN_TOKEN": "a" * 32, "CALIBRANT_INGEST_TOKEN": "i" * 32}
    path = tmp_path / "log.csv"
    with Server(tmp_path / "data", env=tokens) as server_with_token:
        for rows in ("0.5,\n", "0.5,1\n0.5,0\n"):
            path.write_text(f"prob,outcome\n{rows}")
            command = ("send", path, "--monitor", "m", "--url", server_with_token.url)
            run_calibrant(*command, env=os.environ | {"CALIBRANT_TOKEN": "i" * 32})
        counts = server_with_token.http.get("/v1/monitors/m").json()["counts"]
    assert (counts["predictions"], counts["scored"]) == (2, 2)
