"""Generated clients depend on these names, which follow from those of functions and classes."""

import pytest

from calibrant.server.access import AccessControl
from calibrant.server.app import create_api
from calibrant.server.config import Config

SCHEMA_NAMES = """
    AbstainSettings AbstentionReport Alert AlertList AlertSettings Answer Bin Block BlockList
    Calibration Candidate ConformalReport ConformalSettings Counts DeviceCalibration DeviceConformal
    EventSettings FitReport FitScores Frequencies Head Isotonic Map MonitorPage Notice Outcome
    OutcomeSettings Platt Points Prediction Problem Receipt Report RiskCoverage Scores SegmentList
    SegmentReport Settings SilenceRequest SkippedRow Span Status Summary Thresholds WindowSettings
"""
OPERATION_IDS = """
    post_predictions post_outcomes list_monitors create_monitor change_settings get_report
    delete_monitor flush_events list_blocks list_segments get_risk_coverage list_alerts
    silence_monitor end_silence get_calibration deploy_calibration fit_calibration check_health
    check_readiness get_metrics
"""


@pytest.fixture(scope="module")
def document():
    return create_api(None, AccessControl(Config()), None).openapi()


def test_schema_names_are_stable(document):
    assert set(document["components"]["schemas"]) >= set(SCHEMA_NAMES.split())


def test_operation_ids_are_stable(document):
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    assert {operation["operationId"] for operation in operations} >= set(OPERATION_IDS.split())
