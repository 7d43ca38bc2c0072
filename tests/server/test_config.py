import inspect
import os
import subprocess
import sys

import pytest

from calibrant.cli.serve import run_service
from calibrant.errors import Invalid
from calibrant.server.config import Config

SECRET = "whsec_" + "A" * 32


@pytest.fixture(autouse=True)
def _clear_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CALIBRANT_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="calibrant.yml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_flags_override_variables_and_variables_override_the_file(write_file, monkeypatch):
    monkeypatch.setenv("CALIBRANT_CONFIG", str(write_file("{port: 1, host: '::1', data-dir: a}")))
    monkeypatch.setenv("CALIBRANT_PORT", "2")
    monkeypatch.setenv("CALIBRANT_HOST", "localhost")
    config = Config.load(port=0, host=None)
    assert (config.port, config.host, config.data_dir.name) == (0, "localhost", "a")


@pytest.mark.parametrize("size", ["4Gi", "4GiB", "4096 MiB", 4 * 2**30])
def test_max_memory_is_a_size_with_a_unit(size):
    assert Config.load(max_memory=size).max_memory == 4 * 2**30


@pytest.mark.parametrize("size", ["4", "512Mi", "plenty"])
def test_unusable_max_memory_is_refused(size):
    with pytest.raises(Invalid, match="max_memory"):
        Config.load(max_memory=size)


def test_every_serve_flag_is_a_config_key():
    assert inspect.signature(run_service).parameters.keys() - Config.model_fields.keys() == {
        "config"
    }


def test_secrets_resolve_from_variables_and_files(write_file, monkeypatch):
    monkeypatch.setenv("CALIBRANT_ADMIN_TOKEN_FILE", str(write_file("admin\n", "token")))
    monkeypatch.setenv("CALIBRANT_READ_TOKEN", "")
    monkeypatch.setenv("CALIBRANT_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("HOOK", "http://localhost/hidden")
    config = Config.load(write_file("receivers: [{name: chat, url: {env: HOOK}}]"))
    (receiver,) = config.all_receivers
    assert {role: token.get_secret_value() for role, token in config.tokens.items()} == {
        "admin": "admin"
    }
    assert receiver.url.get_secret_value() == "http://localhost/hidden"
    assert receiver.secret.get_secret_value() == SECRET
    assert "hidden" not in repr(config)


def test_url_lists_split_only_between_urls(write_file, monkeypatch):
    monkeypatch.setenv("CALIBRANT_WEBHOOK", "http://localhost/?to=a,b, http://localhost/2")
    monkeypatch.setenv(
        "CALIBRANT_NATS_FILE", str(write_file("nats://u:p@a:1,nats://b:2\n", "nats"))
    )
    config = Config.load()
    assert {
        receiver.name: receiver.url.get_secret_value() for receiver in config.all_receivers
    } == {
        "webhook-552340": "http://localhost/?to=a,b",
        "webhook-6ab50a": "http://localhost/2",
    }
    assert config.location.nats == ("nats://u:p@a:1", "nats://b:2")


def test_receiver_matches_monitors_by_pattern(write_file):
    file = write_file("receivers: [{name: r, url: 'http://localhost', monitors: [falls, plant-*]}]")
    (receiver,) = Config.load(file).all_receivers
    assert list(map(receiver.matches_monitor, ["falls", "plant-7", "falls-2"])) == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "prot: there is no such setting"),
        ("[1]", "must be a mapping"),
        ("port: 1\nwebhook: [http://localhost/hidden", "not valid YAML at line 2"),
        ("webhook: localhost/hidden", "webhook: expected an http"),
        ("webhook_secret: hidden!é", "webhook_secret: expected whsec_"),
        ("admin_token: hidden words", "admin_token: a token must be printable ASCII"),
        ("admin_token: {env: CALIBRANT_ABSENT}", "CALIBRANT_ABSENT is not set"),
        ("admin_token: {file: absent}", "cannot read absent"),
        ("receivers: [{name: r, url: hidden}]", "receivers.0.url: expected an http"),
        (
            "receivers: [{name: r, url: 'http://localhost', format: fax}]",
            "expected one of standard",
        ),
        ("receivers: [{name: r, url: 'http://localhost', format: pagerduty}]", "routing_key"),
        (
            "{webhook: 'http://localhost', receivers: [{name: webhook, url: 'http://localhost'}]}",
            "same",
        ),
        ("monitors: {falls: {events: {pooling: sum}}}", "monitors.falls: events.pooling"),
        ("monitors: {a b: {}}", "monitors.a b: a monitor's name"),
    ],
)
def test_error_names_the_key_and_quotes_no_secret(write_file, text, message):
    with pytest.raises(Invalid, match=message) as error:
        Config.load(write_file(text))
    assert "hidden" not in str(error.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "sensors.example"])
def test_non_loopback_host_requires_a_token(host):
    with pytest.raises(Invalid, match="CALIBRANT_ADMIN_TOKEN"):
        Config(host=host).validate_for_serving()
    Config(host=host, admin_token="t").validate_for_serving()


def test_webhook_names_do_not_depend_on_list_index():
    def get_names(*paths):
        config = Config.load(webhook=[f"http://localhost/{path}" for path in paths])
        return [receiver.name for receiver in config.all_receivers]

    assert get_names("a", "b", "c")[1:] == get_names("b", "c")
    assert get_names("b") == ["webhook"]
    assert "webhook" not in get_names("a", "b")


def test_duplicate_key_is_rejected(write_file):
    with pytest.raises(Invalid, match="line 3 of the config file repeats a key"):
        Config.load(write_file("receivers: []\nport: 1\nreceivers: []"))


def test_missing_space_after_colon_does_not_leak_the_value(write_file):
    with pytest.raises(Invalid, match=r"^admin_token: write a colon and then a space$"):
        Config.load(write_file("{admin_token:hidden}"))


def test_file_variable_replaces_a_reference_in_the_config_file(write_file, monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", "from-config")
    monkeypatch.setenv("CALIBRANT_ADMIN_TOKEN_FILE", str(write_file("from-variable", "token")))
    config = Config.load(write_file("admin_token: {env: OTHER_TOKEN}"))
    assert config.admin_token.get_secret_value() == "from-variable"


def test_variable_conflicts_with_its_file_form(monkeypatch):
    monkeypatch.setenv("CALIBRANT_READ_TOKEN", "hidden")
    monkeypatch.setenv("CALIBRANT_READ_TOKEN_FILE", "token")
    with pytest.raises(Invalid, match=r"^set \w+ or CALIBRANT_READ_TOKEN_FILE, not both$"):
        Config.load()


@pytest.mark.parametrize("token", ["123", "null", "[1]", '{"env":"HOME"}'])
def test_variables_are_not_parsed_as_json(monkeypatch, token):
    monkeypatch.setenv("CALIBRANT_ADMIN_TOKEN", token)
    assert Config.load().admin_token.get_secret_value() == token


@pytest.mark.parametrize("name", ["CALIBRANT_URL", "CALIBRANT_MONITORS", "calibrant_port"])
def test_other_variables_are_ignored(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert Config.load() == Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{admin_token: hidden, admin_token: hidden}", "repeats a key"),
        ("{<<: {port: 1}, admin_token: hidden, admin_token: hidden}", "repeats a key"),
        ("{data-dir: hidden, data_dir: hidden}", "repeats a key"),
        ("monitors: {1: {}, '1': {}}", "repeats a key"),
        ("monitors: {1: {}, 01: {}}", "repeats a key"),
        ("{admin_token: &a hidden, read_token: &a hidden}", "not valid YAML"),
        ("admin_token: !!bool hidden", "not valid YAML"),
        ("port: 010", "leading zero"),
        ("monitors: {08: {}}", "leading zero"),
        ("monitors: {m: {classes: [a, 0o17]}}", "leading zero"),
        ("monitors: {1e3: {}}", "quote it"),
        ("monitors: {m: {classes: [a, 1e3]}}", "quote it"),
        ("monitors: {m: {columns: {prob: 1.5e3}}}", "quote it"),
        ("monitors: {m: {outcomes: {default: no}}}", "ambiguous outcomes.default"),
        ("monitors: {m: {outcomes: {default: 1:30}}}", "ambiguous outcomes.default"),
        ("monitors: {m: {events: {timeout: 1:30}}}", "events.timeout"),
    ],
)
def test_ambiguous_yaml_is_rejected_without_quoting_it(write_file, recwarn, text, message):
    with pytest.raises(Invalid, match=message) as error:
        Config.load(write_file(text))
    assert "hidden" not in str(error.value)
    assert not recwarn


def test_unambiguous_yaml_1_2_is_accepted(write_file):
    text = """
    access_log: yes
    monitors:
      a: &base {classes: [no, yes, '010', '1e3'], conformal: {step: 5e-3}}
      b: {<<: *base, classes: [ok, fall]}
    """
    config = Config.load(write_file(text))
    assert config.access_log is True
    assert config.monitors == {
        "a": {"classes": ["no", "yes", "010", "1e3"], "conformal": {"step": 0.005}},
        "b": {"classes": ["ok", "fall"], "conformal": {"step": 0.005}},
    }


def test_config_loads_without_importing_the_engine():
    code = "import sys, calibrant.server.config; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "calibrant.server.config" in module_names
    assert {"numba", "numpy"}.isdisjoint(module_names)
