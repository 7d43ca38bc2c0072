"""The baseline server: a pydantic model per row, river's log loss and ADWIN, and no storage."""

import math
import sys

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, Field
from river import drift, metrics, utils

app = FastAPI()
log_loss = utils.Rolling(metrics.LogLoss, window_size=5_000)
detector = drift.ADWIN()


class Row(BaseModel):
    ts: float
    prob: float = Field(ge=0, le=1)
    outcome: int


@app.post("/predictions")
async def ingest_predictions(body: list[Row] | Row):
    rows = body if isinstance(body, list) else [body]
    for row in rows:
        log_loss.update(row.outcome, row.prob)
        detector.update(-math.log(max(row.prob if row.outcome else 1 - row.prob, 1e-15)))
    return {"accepted": len(rows)}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
