"""The examples in the README and the guides run as written."""

import json
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from tests.support.receiver import Receiver
from tests.support.server import Server

ROOT_DIRECTORY = Path(__file__).parents[2]


def extract_code_blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT_DIRECTORY / f"docs/{page}.md").read_text(), re.S
    )


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as shared_server:
        yield shared_server


@pytest.fixture
def server(shared_server):
    """The shared server, whose monitors are deleted after each test."""
    yield shared_server
    for monitor in shared_server.http.get("/v1/monitors").json()["monitors"]:
        shared_server.http.delete(f"/v1/monitors/{monitor['name']}").raise_for_status()


@pytest.fixture
def firing_monitor_path(server):
    """The path of a monitor that is firing because its true temperature is 2."""
    rng = np.random.default_rng(0)
    logit = rng.normal(0, 2, 5_000)
    rows = {"logit": (2 * logit).tolist(), "outcome": (rng.logistic(size=5_000) < logit).tolist()}
    server.http.post("/v1/monitors/falls/predictions", json=rows).raise_for_status()
    return "/v1/monitors/falls"


@pytest.fixture
def run_examples(server, require_program, tmp_path):
    """A function that runs code blocks against `server` and returns their stdout."""

    def run_blocks(blocks, language="sh", **env):
        script = re.sub(r"(?m)^calibrant (serve|demo)\b.*", "", "".join(blocks))
        script = re.sub(r"http://127.0.0.1:8000|localhost:8000", server.url, script)
        if "curl " in script:
            script = script.replace(
                "curl ", f"{require_program('curl')} --fail -sS --write-out '\\n' "
            )
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.run(
            ["sh", "-ec", script] if language == "sh" else [sys.executable, "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "CALIBRANT_URL": server.url} | env,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    return run_blocks


@pytest.mark.parametrize(
    ("page", "language", "expected_scored_counts"),
    [
        ("sending-data", "sh", {"door": 1, "falls": 2}),
        ("outcomes", "sh", {"boiler": 2, "wards": 0}),
        ("settings", "sh", {"gait": 0}),
        ("../README", "sh", {"door": 1}),
        ("python", "python", {"falls-v2": 20_000}),
        ("command-line", "sh", {"imported": 20_000}),
    ],
)
def test_examples_score_expected_rows(server, run_examples, page, language, expected_scored_counts):
    run_examples(extract_code_blocks(page, language), language)
    for name, count in expected_scored_counts.items():
        assert server.http.get(f"/v1/monitors/{name}").json()["counts"]["scored"] == count


def test_api_examples_match_replies(server, run_examples):
    receipt, problem = map(json.loads, extract_code_blocks("api", "json"))
    first, _, report = map(json.loads, run_examples(extract_code_blocks("api", "sh")).splitlines())
    assert (first, report["counts"]["scored"]) == (receipt, 1)
    rejection = server.http.post("/v1/monitors/falls/predictions", json=[{"prob": 1}, {"prob": 2}])
    assert rejection.json() | {"detail": problem["detail"]} == problem


def test_alert_example_matches_report(server, firing_monitor_path):
    (documented,) = map(json.loads, extract_code_blocks("alerts", "json"))
    alert = server.http.get(firing_monitor_path).json()["alerts"][0]
    assert (alert["kind"], alert.keys()) == (documented["kind"], documented.keys())


def test_recalibration_examples(server, run_examples, firing_monitor_path):
    dry_run, deployed_fit, fitted, manual = map(
        json.loads, run_examples(extract_code_blocks("recalibration", "sh")).splitlines()
    )
    assert (dry_run["deployed"], deployed_fit["deployed"]) == (False, True)
    assert (fitted["temperature"], manual["temperature"]) == (pytest.approx(2, rel=0.1), 2.4)
    (documented,) = map(json.loads, extract_code_blocks("recalibration", "json"))
    assert (
        server.http.put(f"{firing_monitor_path}/calibration", json=documented).json()["curve"]
        == documented["curve"]
    )


def test_webhook_examples(run_examples, firing_monitor_path, require_program):
    require_program("openssl")
    send_test_block, silence_block = extract_code_blocks("webhooks", "sh")
    with Receiver() as receiver:
        send_test_block = send_test_block.replace("http://localhost:9000/alerts", receiver.url)
        secret = run_examples([send_test_block, 'echo "$CALIBRANT_WEBHOOK_SECRET"']).split()[-1]
    attempt = receiver.successful_attempts[0]
    namespace = {"secret": secret, "request_body": attempt.body, "request_headers": attempt.headers}
    exec(*extract_code_blocks("webhooks", "python"), namespace)
    assert namespace["notice"]["type"] == "alert.firing"
    silenced = [
        json.loads(reply)["silenced_until"] for reply in run_examples([silence_block]).splitlines()
    ]
    assert list(map(bool, silenced)) == [True, True, False]


@pytest.mark.parametrize("has_key_usage", [True, False])
def test_private_ca_example(run_examples, require_program, tmp_path, has_key_usage):
    require_program("openssl")
    (block,) = [each for each in extract_code_blocks("deployment", "sh") if "ca.pem" in each]
    run_examples([block if has_key_usage else re.sub(r"-addext keyUsage\S+", "", block)])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "host.pem", tmp_path / "host.key")
    with Receiver(ssl_context=context) as receiver:
        command = f"SSL_CERT_FILE=ca.pem calibrant test-webhook --webhook {receiver.url} || true"
        output = run_examples([command])
    assert ("delivered" if has_key_usage else "does not include key usage extension") in output


def test_receiver_config_example_is_valid(run_examples, tmp_path):
    (config,) = extract_code_blocks("webhooks", "yaml")
    (tmp_path / "pagerduty").write_text("0" * 32)
    (tmp_path / "calibrant.yml").write_text(config.replace("/run/secrets/", ""))
    output = run_examples(
        ["calibrant check calibrant.yml"], SLACK_WEBHOOK_URL="http://localhost:9000"
    )
    assert "chat (slack), on-call (pagerduty)" in output


def test_operations_config_example_is_valid(run_examples, tmp_path, require_program):
    require_program("openssl")
    (tmp_path / "calibrant.yml").write_text(*extract_code_blocks("operations", "yaml"))
    assert "calibrant.yml is valid" in run_examples(extract_code_blocks("operations", "sh"))


def test_backup_and_restore_example(server, run_examples, firing_monitor_path, tmp_path):
    (tmp_path / "calibrant-data").symlink_to(server.data_dir)
    run_examples(extract_code_blocks("durability", "sh")[:1])
    with Server(tmp_path / "new-data") as restored:
        assert (
            restored.http.get(firing_monitor_path).json()
            == server.http.get(firing_monitor_path).json()
        )


def test_dashboard_example_writes_html(run_examples, tmp_path):
    (tmp_path / "predictions.csv").write_text("prob,outcome\n0.9,1\n")
    run_examples(extract_code_blocks("dashboard", "sh"))
    assert "Reliability" in (tmp_path / "report.html").read_text()


def test_prometheus_examples_are_valid(run_examples, require_program, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT_DIRECTORY / "deploy")
    (tmp_path / "read_token").write_text("token")
    (scrape_config,), (query,) = (
        extract_code_blocks("metrics", "yaml"),
        extract_code_blocks("metrics", "promql"),
    )
    rules = {"groups": [{"name": "manual", "rules": [{"record": "ratio", "expr": query}]}]}
    YAML(typ="safe").dump(rules, tmp_path / "rules.yml")
    config = scrape_config.replace("/run/secrets/", "") + "rule_files: [rules.yml]\n"
    (tmp_path / "prometheus.yml").write_text(config)
    script = "".join(
        [*extract_code_blocks("metrics", "sh"), "promtool check config prometheus.yml"]
    )
    assert "1 rules found" in run_examples(
        [script.replace("promtool", str(require_program("promtool")))]
    )
