"""Webhook delivery from a real server."""

import pytest
from ruamel.yaml import YAML

from tests.support.overconfident import draw_overconfident_rows
from tests.support.processes import wait_until
from tests.support.receiver import HANG, Receiver
from tests.support.server import Server

RECEIVER_NAMES = ("steady", "flaky", "gone", "throttled", "pagerduty")


@pytest.fixture(scope="module")
def receivers():
    receivers = {name: Receiver() for name in RECEIVER_NAMES}
    yield receivers
    for receiver in receivers.values():
        receiver.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory, receivers):
    """Receiver `steady` matches every monitor; each other one matches its own name as a prefix."""
    directory = tmp_path_factory.mktemp("webhooks")
    entries = {
        name: {"url": each.url, "monitors": [f"{name}*"]} for name, each in receivers.items()
    }
    entries["steady"]["monitors"] = ["*"]
    entries["flaky"]["timeout"] = "60s"
    entries["pagerduty"] |= {"format": "pagerduty", "routing_key": "R" * 32}
    config = {"receivers": [{"name": name, **entry} for name, entry in entries.items()]}
    YAML(typ="safe").dump(config, directory / "config.yml")
    flags = ("--config", directory / "config.yml", "--log-level", "debug")
    with Server(directory / "data", *flags) as server:
        yield server


def fire_alert(server, monitor):
    server.http.post(
        f"/v1/monitors/{monitor}/predictions", json=draw_overconfident_rows()
    ).raise_for_status()


def resolve_alert(server, monitor):
    server.http.put(
        f"/v1/monitors/{monitor}/calibration", json={"temperature": 3}
    ).raise_for_status()


def wait_for_notice_types(receiver, monitor, count):
    def list_types():
        return [each["type"] for each in receiver.notices if each["data"]["monitor"] == monitor]

    receiver.wait_until(lambda: len(list_types()) >= count)
    return [kind.removeprefix("alert.") for kind in list_types()]


def wait_for_metric(server, line):
    wait_until(lambda: line in server.http.get("/metrics").text, f"{line} in /metrics", timeout=30)


def test_notices_survive_receiver_hang_failure_and_server_restart(server, receivers):
    flaky = receivers["flaky"]
    flaky.queued_replies.append(HANG)
    flaky.default_reply = 500
    fire_alert(server, "flaky")
    flaky.wait_until(lambda: flaky.attempts)
    resolve_alert(server, "flaky")
    assert wait_for_notice_types(receivers["steady"], "flaky", 2) == ["firing", "resolved"]
    assert len(flaky.attempts) == 1

    flaky.release_connections()
    flaky.wait_until(lambda: len(flaky.attempts) == 2)
    wait_for_metric(server, 'calibrant_webhook_up{receiver="flaky"} 0.0')
    wait_for_metric(server, 'calibrant_webhook_backlog{receiver="flaky"} 2.0')

    server.kill()
    flaky.default_reply = 200
    server.start()
    assert wait_for_notice_types(flaky, "flaky", 2) == ["firing", "resolved"]
    assert len({each.headers["webhook-id"] for each in flaky.attempts[:-1]}) == 1
    wait_for_metric(server, 'calibrant_webhook_backlog{receiver="flaky"} 0.0')
    assert "Receiver flaky did not take" in server.log
    assert "/hook" not in server.log + server.http.get("/metrics").text


@pytest.mark.parametrize(
    ("name", "reply"), [("gone", 410), ("throttled", (429, {"retry-after": "3600"}))]
)
def test_410_and_429_pause_delivery_for_all_monitors(server, receivers, name, reply):
    receivers[name].queued_replies.append(reply)
    for monitor in (f"{name}-1", f"{name}-2"):
        fire_alert(server, monitor)
        assert wait_for_notice_types(receivers["steady"], monitor, 1) == ["firing"]
    wait_for_metric(server, f'calibrant_webhook_up{{receiver="{name}"}} 0.0')
    wait_for_metric(server, f'calibrant_webhook_backlog{{receiver="{name}"}} 2.0')
    assert len(receivers[name].attempts) == 1


def test_firing_alert_is_sent_when_silence_expires(server, receivers):
    server.http.put("/v1/monitors/muted")
    server.http.put("/v1/monitors/muted/silence", json={"for": "1h"})
    fire_alert(server, "muted")
    fire_alert(server, "loud")
    wait_for_notice_types(receivers["steady"], "loud", 1)
    assert wait_for_notice_types(receivers["steady"], "muted", 0) == []
    server.http.put("/v1/monitors/muted/silence", json={"for": "100ms"})
    assert wait_for_notice_types(receivers["steady"], "muted", 1) == ["firing"]


def test_silence_expires_while_the_monitor_is_idle(server):
    server.http.put("/v1/monitors/idle")
    reply = server.http.put("/v1/monitors/idle/silence", json={"for": "500ms"})
    assert reply.json()["silenced_until"]
    wait_for_metric(server, 'calibrant_silenced{monitor="idle"} 0.0')
    assert server.http.get("/v1/monitors/idle").json()["silenced_until"] is None


def test_deleting_monitor_resolves_incident_despite_receiver_failure(server, receivers):
    receiver = receivers["pagerduty"]
    receiver.queued_replies.extend([202, 503])
    fire_alert(server, "pagerduty")
    receiver.wait_for_notices(1)
    assert server.http.delete("/v1/monitors/pagerduty").status_code == 204
    trigger, resolve = receiver.wait_for_notices(2)
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert trigger["dedup_key"] == resolve["dedup_key"]
    assert "_deleted" not in server.http.get("/v1/monitors").text
    assert server.http.get("/v1/monitors/_deleted").status_code == 422
    assert (
        server.http.post("/v1/monitors/_deleted/predictions", json={"prob": 1}).status_code == 422
    )
