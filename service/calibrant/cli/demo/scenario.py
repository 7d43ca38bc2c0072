"""The demo's steps: a calibrated fleet, one drifting pump, its alert, and the repair."""

import time
from itertools import islice
from queue import SimpleQueue
from typing import Any

import httpx
from rich.console import Console

from calibrant.cli.demo.data_sources import PumpFleet, forecast_water_flow
from calibrant.cli.demo.servers import run_temporary_service, run_webhook_receiver
from calibrant.errors import Unavailable
from calibrant.report import Alert, Notice, NoticeType

_PUMP_COUNT = 24
_DRIFTING_PUMP = "pump-17"
_DRIFTED_GAIN = 2.0
_BATCH_INTERVAL_SECONDS = 0.25
_BATCH_ROWS_PER_PUMP = 250
_BATCH_FLOW_ROWS = 20

console = Console(highlight=False)


class Simulation:
    """Posts a batch to both monitors every `_BATCH_INTERVAL_SECONDS`, or unthrottled if `fast`."""

    def __init__(self, http: httpx.Client, notices: SimpleQueue[Notice], *, fast: bool) -> None:
        self.fleet = PumpFleet(_PUMP_COUNT)
        self._flow_forecasts = forecast_water_flow()
        self._http = http
        self._notices = notices
        self._is_throttled = not fast
        self._last_batch_time = time.time() - _BATCH_INTERVAL_SECONDS

    def call_api(self, method: str, path: str, body: object = None) -> Any:
        return self._http.request(method, path, json=body).raise_for_status().json()

    def post_batch(self, rows_per_pump: int = _BATCH_ROWS_PER_PUMP) -> None:
        now = time.time()
        pump_rows = self.fleet.generate_rows(rows_per_pump, self._last_batch_time, now)
        self.call_api("POST", "pumps/predictions", pump_rows)
        self._last_batch_time = now
        if flow_rows := list(islice(self._flow_forecasts, _BATCH_FLOW_ROWS)):
            self.call_api("POST", "water-flow/predictions", flow_rows)
        if self._is_throttled:
            time.sleep(max(0, now + _BATCH_INTERVAL_SECONDS - time.time()))

    def post_batches(self, *, seconds: float) -> None:
        for _ in range(round(seconds / _BATCH_INTERVAL_SECONDS)):
            self.post_batch()

    def post_until_notice(self, notice_type: NoticeType) -> Notice:
        """Post batches until a notice of `notice_type` arrives for `pumps`, and return it."""
        while True:
            self.post_batch()
            while not self._notices.empty():
                notice = self._notices.get()
                if notice["type"] == notice_type and notice["data"]["monitor"] == "pumps":
                    return notice


def run_scenario(port: int, *, fast: bool) -> None:
    notices: SimpleQueue[Notice] = SimpleQueue()
    console.print("Starting a server. The very first start compiles its kernels, and is slower.")
    with (
        run_webhook_receiver(notices) as webhook_url,
        run_temporary_service(port, webhook_url) as url,
        httpx.Client(base_url=f"{url}/v1/monitors/", timeout=60, trust_env=False) as http,
    ):
        simulation = Simulation(http, notices, fast=fast)
        try:
            _start_monitors(simulation, url)
            alert = _inject_drift(simulation, url)
            _repair_pump(simulation, alert)
            if not fast:
                console.print("\nThe fleet keeps running. Press Ctrl-C to stop.")
                while True:
                    simulation.post_batch(rows_per_pump=10)
        except httpx.HTTPError as error:
            raise Unavailable(f"a request to the demo's server failed: {error}") from None


def _start_monitors(simulation: Simulation, url: str) -> None:
    pump_settings = {"classes": ["ok", "fault"], "window": {"blocks": 20, "size": 2400}}
    simulation.call_api("PUT", "pumps", pump_settings)
    simulation.call_api("PUT", "water-flow", {"window": {"blocks": 20, "size": 24}})
    console.print(
        f"\nOpen [bold]{url}/[/] to watch two monitors:\n"
        f"  [bold]pumps[/]       fault classifiers on {_PUMP_COUNT} simulated pumps\n"
        "  [bold]water-flow[/]  an online forecaster on a real pipeline (data: Tecnojest s.r.l.)"
    )
    _print_step(1, "Every pump is calibrated. The alarms learn how noisy the data is.")
    simulation.post_batches(seconds=5)


def _inject_drift(simulation: Simulation, url: str) -> Alert:
    """Make `_DRIFTING_PUMP` overconfident, and return the alert that fires."""
    _print_step(2, f"The sensor of {_DRIFTING_PUMP} ages, and its model turns overconfident.")
    simulation.fleet.gains[_DRIFTING_PUMP] = _DRIFTED_GAIN
    notice = simulation.post_until_notice("alert.firing")
    _print_step(3, "calibrant names the pump, and this webhook arrives:")
    console.print_json(data=notice)
    console.print(f"See it at [bold]{url}/monitors/pumps[/]")
    simulation.post_batches(seconds=8)
    return notice["data"]


def _repair_pump(simulation: Simulation, alert: Alert) -> None:
    """Rescale only the pump in `alert`: a monitor-wide temperature would miscalibrate the rest."""
    pump = alert["segments"][0]["source"]
    segments = simulation.call_api("GET", "pumps/segments")["segments"]
    temperature = next(
        segment["best_temperature"] for segment in segments if segment["segment"]["source"] == pump
    )
    _print_step(
        4, f"The repair: {pump} now divides its logits by {temperature:.2f}, as calibrant fitted."
    )
    simulation.fleet.gains[pump] /= temperature
    notice = simulation.post_until_notice("alert.resolved")
    _print_step(5, f"It is calibrated again, and [green]{notice['type']}[/] arrives.")


def _print_step(number: int, text: str) -> None:
    console.print(f"\n[bold cyan]{number}.[/] {text}")
