"""Replaying a journal through a detector other than the one that wrote it."""

import pytest

from calibrant.engine import commands
from calibrant.engine.alert.delivery import Finish, build_delivery_record
from calibrant.engine.alert.manager import CONFIRMATION_UNIT_COUNT
from calibrant.engine.detect.cusum.detector import CusumDetector
from calibrant.engine.report import queries
from tests.support.engine import MonitorDriver, restore_snapshot
from tests.upgrade.scenario import simulate_rows


class PagedDriver(MonitorDriver):
    """Keeps the journal, and delivers every notice to one receiver after each post."""

    def __init__(self):
        self.journal, self.paged = [], []
        super().__init__()

    def apply_record(self, record):
        self.journal.append(record)
        return super().apply_record(record)

    def post_and_deliver(self, seed, row_count, factor):
        self.now += 1
        self.post_rows(simulate_rows("binary", seed, row_count, factor))
        outbox = self.monitor.alerts.outbox
        self.apply_record(
            build_delivery_record(outbox.build_route({"pager": ["warning"]}), self.now)
        )
        for message in list(outbox.queues["pager"]["messages"]):
            self.paged.append((message["notice"]["type"], message["notice"]["data"]["id"]))
            self.apply_record(build_delivery_record(Finish(message["id"], True), self.now, "pager"))

    def replay_journal(self):
        self.monitor, _ = commands.create_monitor(
            "test", {}, self.monitor.alerts.incidents.created_at
        )
        for record in self.journal:
            self.monitor.apply_record(record)


@pytest.fixture
def skip_batches(monkeypatch):
    """Make the CUSUM detector ignore its next batches."""
    update, remaining = CusumDetector.update, []
    monkeypatch.setattr(
        CusumDetector, "update", lambda *given: remaining.pop() if remaining else update(*given)
    )
    return lambda count: remaining.extend([()] * count)


@pytest.mark.parametrize(("writer_delay", "reader_delay"), [(0, 0), (0, 1), (1, 0), (0, 2)])
def test_announced_incident_keeps_its_id_and_resolves_once(
    skip_batches, writer_delay, reader_delay
):
    driver = PagedDriver()
    skip_batches(writer_delay)
    for seed in (0, 1):
        driver.post_and_deliver(seed, 3_000, factor=4)
    [(_, alert_id)] = driver.paged

    skip_batches(reader_delay)
    driver.replay_journal()
    driver.post_and_deliver(2, CONFIRMATION_UNIT_COUNT + 1_000, factor=4)
    assert driver.report["alerts"][0]["id"] == alert_id
    assert driver.paged == [("alert.firing", alert_id)]

    driver.deploy_calibration(temperature=4)
    driver.post_and_deliver(3, 1, factor=4)
    assert driver.paged == [("alert.firing", alert_id), ("alert.resolved", alert_id)]


def test_unconfirmed_incident_resolves_after_the_confirmation_period():
    driver = PagedDriver()
    driver.post_and_deliver(0, 1_500, factor=4)
    [(_, alert_id)] = driver.paged
    state = driver.monitor.dump_state()
    del state["cusum"], state["shift"]
    driver.monitor = restore_snapshot(state)
    driver.advance_clock(1)

    driver.post_and_deliver(1, CONFIRMATION_UNIT_COUNT - 1, factor=1)
    driver.reload_from_snapshot()
    assert driver.report["state"] == "firing"
    driver.post_and_deliver(2, 1, factor=1)
    assert driver.report["state"] == "ok"
    assert driver.paged == [("alert.firing", alert_id), ("alert.resolved", alert_id)]


def test_replayed_deploy_seeds_the_same_conformal_thresholds(skip_batches):
    driver = PagedDriver()
    driver.post_and_deliver(0, 4_000, factor=1)
    driver.post_and_deliver(1, 1_500, factor=4)
    driver.deploy_calibration(temperature=4)
    assert driver.journal[-1].drift_unit_count < 2_500
    expected = queries.build_device_calibration(driver.monitor)

    skip_batches(2)
    driver.replay_journal()
    assert queries.build_device_calibration(driver.monitor) == expected
