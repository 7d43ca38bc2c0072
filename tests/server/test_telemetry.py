from prometheus_client import generate_latest

from calibrant.server.telemetry import Telemetry


def test_requests_are_counted_by_status_and_timed_by_route():
    telemetry = Telemetry([])
    for status, seconds in [(200, 0.001), (200, 0.5), (422, 60)]:
        telemetry.record_request("POST", "/rows", status, seconds)

    def get_value(name, **labels):
        labels |= {"method": "POST", "route": "/rows"}
        return telemetry.registry.get_sample_value(f"calibrant_http_{name}", labels)

    assert [get_value("requests_total", status=status) for status in ("200", "422")] == [2, 1]
    bounds = ("0.001", "1.0", "30.0", "+Inf")
    assert [get_value("request_duration_seconds_bucket", le=le) for le in bounds] == [1, 2, 2, 3]
    assert b"_created" not in generate_latest(telemetry.registry)


def test_unknown_methods_share_one_label():
    telemetry = Telemetry([])
    for method in ("TRACE", "PROPFIND"):
        telemetry.record_request(method, "other", 405, 0.001)
    labels = {"method": "other", "route": "other", "status": "405"}
    assert telemetry.registry.get_sample_value("calibrant_http_requests_total", labels) == 2
