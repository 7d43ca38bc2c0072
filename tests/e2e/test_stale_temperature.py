"""The lifecycle of one alert, from drift in a simulated fall detector to recalibration."""

import numpy as np
import pytest
from standardwebhooks import Webhook

from tests.support.receiver import Receiver
from tests.support.server import Server

SECRET = "whsec_" + "c2VjcmV0" * 4
MONITOR_PATH = "/v1/monitors/falls"
DEPLOYED_TEMPERATURE, STEPS_PER_EVENT, EVENT_COUNT, BATCH_SIZE = 1.5, 3, 8000, 250


def draw_events(rng, first_event, temperature):
    """Return steps whose mean per event is calibrated at `temperature`, and the outcomes."""
    true_logits = rng.normal(-0.5, 1.5, BATCH_SIZE)
    is_fall = rng.random(BATCH_SIZE) < 1 / (1 + np.exp(-true_logits))
    pooled_probs = 1 / (1 + np.exp(-temperature * true_logits))
    step_offsets = np.minimum(pooled_probs, 1 - pooled_probs) * rng.random(BATCH_SIZE)
    keys = [
        {"source": f"s{event % 4}", "event": event}
        for event in range(first_event, first_event + BATCH_SIZE)
    ]
    steps = [
        {**key, "prob": mean + (step - 1) * offset, "end": step == STEPS_PER_EVENT - 1}
        for step in range(STEPS_PER_EVENT)
        for key, mean, offset in zip(keys, pooled_probs, step_offsets, strict=True)
    ]
    outcomes = [
        {**key, "outcome": "fall" if y else "ok"} for key, y in zip(keys, is_fall, strict=True)
    ]
    return steps, outcomes


def send_events(http, rng, first_event, event_count, temperature):
    """Send events with their outcomes delayed by two batches, and return the report."""
    delayed_outcomes = []
    for start in range(first_event, first_event + event_count, BATCH_SIZE):
        steps, outcomes = draw_events(rng, start, temperature)
        assert http.post(f"{MONITOR_PATH}/predictions", json=steps).json()["accepted"] == len(steps)
        delayed_outcomes.append(outcomes)
        if len(delayed_outcomes) > 2:
            http.post(f"{MONITOR_PATH}/outcomes", json=delayed_outcomes.pop(0)).raise_for_status()
    assert http.get(MONITOR_PATH).json()["counts"]["pending"] == 2 * BATCH_SIZE * STEPS_PER_EVENT
    for outcomes in delayed_outcomes:
        http.post(f"{MONITOR_PATH}/outcomes", json=outcomes).raise_for_status()
    return http.get(MONITOR_PATH).json()


def test_stale_temperature_fires_once_and_deploy_resolves_it(tmp_path):
    rng = np.random.default_rng(7)
    env = {"CALIBRANT_WEBHOOK_SECRET": SECRET}
    with Receiver() as receiver, Server(tmp_path, "--webhook", receiver.url, env=env) as server:
        server.http.put(
            MONITOR_PATH, json={"classes": ["ok", "fall"], "temperature": DEPLOYED_TEMPERATURE}
        )
        healthy = send_events(server.http, rng, 0, EVENT_COUNT, DEPLOYED_TEMPERATURE)
        assert (healthy["state"], healthy["total"]["n"]) == ("ok", EVENT_COUNT)
        assert receiver.attempts == []

        stale = send_events(server.http, rng, EVENT_COUNT, EVENT_COUNT, 2 * DEPLOYED_TEMPERATURE)
        (notice,) = receiver.wait_for_notices(1)
        alert = notice["data"]
        assert (notice["type"], stale["state"]) == ("alert.firing", "firing")
        assert (alert["kind"], alert["direction"]) == ("stale_temperature", "overconfident")
        assert alert["at_unit"] > EVENT_COUNT
        firing = 'calibrant_alert_firing{kind="stale_temperature",monitor="falls"} 1.0'
        assert firing in server.http.get("/metrics").text

        assert server.stop() == 0
        assert server.start().http.get(MONITOR_PATH).json() == stale

        (current,) = (each for each in stale["alerts"] if each["severity"] == "warning")
        assert current["suggested"] == pytest.approx(2 * DEPLOYED_TEMPERATURE, rel=0.15)
        calibration = {"temperature": current["suggested"]}
        server.http.put(f"{MONITOR_PATH}/calibration", json=calibration).raise_for_status()
        receiver.wait_for_notices(2)
        recalibrated = send_events(
            server.http, rng, 2 * EVENT_COUNT, EVENT_COUNT // 2, 2 * DEPLOYED_TEMPERATURE
        )

    assert (recalibrated["state"], recalibrated["total"]["n"]) == ("ok", EVENT_COUNT // 2)
    assert recalibrated["window"]["ece"] < stale["window"]["ece"] / 2
    assert (
        recalibrated["counts"]["scored"]
        == recalibrated["counts"]["predictions"]
        == 2.5 * EVENT_COUNT * STEPS_PER_EVENT
    )
    verified_notices = [
        Webhook(SECRET).verify(each.body, each.headers) for each in receiver.attempts
    ]
    assert [(each["type"], each["data"]["id"]) for each in verified_notices] == [
        ("alert.firing", alert["id"]),
        ("alert.resolved", alert["id"]),
    ]
