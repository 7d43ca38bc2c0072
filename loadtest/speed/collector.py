"""Evidently's collector, which computes one report after REQUEST_COUNT requests.

    python collector.py PORT REQUEST_COUNT

This runs in Evidently's virtual environment, on Python 3.14. The report is discarded, not uploaded.
"""

import sys

import uvicorn
from evidently.legacy.collector import app, config
from evidently.legacy.metrics import ClassificationQualityMetric
from evidently.legacy.report import Report


async def drop_snapshot(collector, storage):
    pass


if __name__ == "__main__":
    port, request_count = map(int, sys.argv[1:])
    collector = config.CollectorConfig(
        id="speed",
        trigger=config.RowsCountTrigger(rows_count=request_count),
        report_config=config.ReportConfig.from_report(Report([ClassificationQualityMetric()])),
        project_id="unused",
    )
    config.CollectorServiceConfig(collectors={"speed": collector}).save(config.CONFIG_PATH)
    app.send_snapshot = drop_snapshot
    uvicorn.run(app.create_app(), host="127.0.0.1", port=port, log_level="warning")
