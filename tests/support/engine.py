"""Drives the engine as the service does, on a simulated clock."""

import asyncio

import msgspec

from calibrant import formats
from calibrant.engine import commands
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Flush, Ingest, Tick
from calibrant.engine.report import queries
from calibrant.store import codec, migrations

START_TIME = 1_800_000_000.0


class MonitorDriver:
    """A monitor with `settings`, whose records are timestamped with `now`."""

    def __init__(self, **settings):
        self.now = START_TIME
        self.monitor, _ = commands.create_monitor("test", settings, self.now)

    def apply_record(self, record):
        """Validate `record`, round-trip it through the journal codec, and apply it."""
        commands.validate_record(self.monitor, record)
        _, (decoded_record,) = codec.decode_entry(codec.encode_entry([record]))
        return self.monitor.apply_record(decoded_record)

    def post_rows(self, rows, kind="predictions", **options):
        """Ingest `rows` as JSON and return the receipt. `options` are fields of the `Request`."""
        parsed = formats.decode_request(
            msgspec.json.encode(rows),
            content_type="application/json",
            kind=kind,
            settings=self.monitor.settings,
            layout=self.monitor.layout,
        )
        request = msgspec.structs.replace(parsed.request, **options)
        return self.apply_record(Ingest(time=self.now, rows=parsed.rows, requests=(request,)))[0]

    def post_outcomes(self, rows):
        return self.post_rows(rows, "outcomes")

    def request_answers(self, rows):
        return self.post_rows(rows, answer=True)["answers"]

    def patch_settings(self, **changes):
        self.apply_record(
            commands.build_configure_record(self.monitor, changes, self.now, replace=False)
        )

    def deploy_calibration(self, **calibration):
        self.apply_record(commands.build_deploy_record(self.monitor, calibration, self.now))

    def flush(self):
        self.apply_record(Flush(time=self.now))

    def advance_clock(self, seconds):
        self.now += seconds
        self.apply_record(Tick(time=self.now))

    def reload_from_snapshot(self):
        """Replace the monitor with one restored from its snapshot."""
        self.monitor = restore_snapshot(self.monitor.dump_state())

    @property
    def report(self):
        return queries.build_report(self.monitor)

    @property
    def counts(self):
        return self.report["counts"]

    @property
    def total(self):
        return self.report["total"]

    def list_firing_kinds(self):
        return [alert["kind"] for alert in self.report["alerts"] if alert["status"] == "firing"]


def restore_snapshot(state):
    """Return the monitor that loads from `state` after it has been encoded and decoded."""

    async def iterate_chunks():
        for chunk in codec.encode_snapshot(state):
            yield chunk

    format_version, decoded = asyncio.run(codec.decode_snapshot(iterate_chunks()))
    return Monitor.from_state(migrations.upgrade_snapshot(decoded, format_version))


def build_rows(**columns):
    """Return row dicts from equally long arrays or iterables."""
    lists = [each.tolist() if hasattr(each, "tolist") else each for each in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
