import pytest
from typer.testing import CliRunner

from calibrant.cli import app
from calibrant.server.config import Config
from tests.support.receiver import Receiver


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_check_summarizes_config_without_secrets(tmp_path):
    config = tmp_path / "config.yml"
    config.write_text(
        "{read_token: hidden, webhook: 'http://localhost/hidden', monitors: {falls: }}"
    )
    result = run_cli("check", config)
    assert result.exit_code == 0
    assert all(word in result.output for word in ("valid", "read", "falls", "webhook (standard)"))
    assert "hidden" not in result.output


@pytest.mark.parametrize("command", [["check"], ["serve", "--config"]])
def test_non_loopback_host_without_tokens_is_rejected(tmp_path, command):
    (tmp_path / "config.yml").write_text("host: 192.0.2.1")
    assert "needs tokens" in str(run_cli(*command, tmp_path / "config.yml").exception)


def test_test_webhook_sends_firing_and_resolved_to_each_receiver():
    with Receiver(500) as failing, Receiver() as working:
        result = run_cli("test-webhook", "--webhook", failing.url, "--webhook", working.url)
    first, second = (
        receiver.name for receiver in Config.load(webhook=[failing.url, working.url]).all_receivers
    )
    assert result.output == f"{first}: failed (HTTP 500)\n{second}: delivered (HTTP 200)\n"
    assert result.exit_code == 1
    assert [notice["type"] for notice in working.notices] == ["alert.firing", "alert.resolved"]
    assert len(failing.attempts) == 1


def test_receiver_option_selects_one_receiver():
    with Receiver() as skipped, Receiver() as selected:
        command = ("test-webhook", "--webhook", skipped.url, "--webhook", selected.url)
        name = Config.load(webhook=[skipped.url, selected.url]).all_receivers[1].name
        assert run_cli(*command, "--receiver", name).exit_code == 0
        assert name in str(run_cli(*command, "--receiver", "unknown").exception)
    assert (len(skipped.attempts), len(selected.attempts)) == (0, 2)


def test_check_rejects_invalid_tls_certificate(tmp_path):
    config = tmp_path / "config.yml"
    config.write_text(f"tls_cert: {config}")
    assert "cannot use tls_cert" in str(run_cli("check", config).exception)


def test_backup_data_dir_overrides_nats_environment_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("CALIBRANT_NATS", "not a server")
    result = run_cli("backup", tmp_path / "out", "--data-dir", tmp_path)
    assert f"{tmp_path} holds no calibrant data" in str(result.exception)


@pytest.mark.parametrize("name", ["config.yml", "journal.sqlite", "journal.sqlite-wal"])
def test_backup_does_not_overwrite_its_inputs(tmp_path, name):
    content = f"data_dir: {tmp_path}\n"
    for each in {"config.yml", "journal.sqlite", name}:
        (tmp_path / each).write_text(content)
    result = run_cli("backup", tmp_path / name, "--config", tmp_path / "config.yml")
    assert "would overwrite the input" in str(result.exception or result.output)
    assert (tmp_path / name).read_text() == content
