from datetime import UTC, datetime
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from calibrant import Monitor, Refusal

rng = np.random.default_rng(0)
LOGITS = 2 * rng.normal(size=(4_000, 3))
LABELS = (LOGITS / 2 + rng.gumbel(size=LOGITS.shape)).argmax(axis=1)
CLASS_COLUMNS = {f"logit_{k}": LOGITS[:, k] for k in range(3)} | {"outcome": LABELS}


@pytest.mark.parametrize(
    "data",
    [
        {"logits": LOGITS, "outcome": LABELS},
        {"logits": LOGITS.tolist(), "outcome": LABELS.tolist()},
        pd.DataFrame(CLASS_COLUMNS),
        pd.DataFrame({"logits": list(LOGITS), "outcome": pd.Categorical(LABELS)}),
        pa.table(CLASS_COLUMNS),
        [{"logits": row, "outcome": label} for row, label in zip(LOGITS, LABELS, strict=True)],
    ],
    ids=["arrays", "lists", "frame", "frame of arrays", "arrow", "rows"],
)
def test_nll_matches_scikit_learn_for_every_input_container(data):
    monitor = Monitor(temperature=2)
    assert monitor.predictions(data)["accepted"] == len(LABELS)
    expected = log_loss(LABELS, softmax(LOGITS / 2, axis=1))
    assert monitor.report()["total"]["nll"] == pytest.approx(expected)


def test_nan_outcome_leaves_unit_pending():
    monitor = Monitor()
    monitor.predictions(prob=np.array([0.2, 0.9]), outcome=np.array([0, np.nan]), id=[1, 2])
    assert monitor.report()["counts"]["pending"] == 1
    monitor.outcomes(id=np.int64(2), outcome=np.True_)
    assert monitor.report()["counts"]["scored"] == 2


def test_uuids_are_accepted_as_keys():
    monitor, ids = Monitor(), [uuid4(), uuid4()]
    monitor.predictions(prob=0.5, id=ids)
    monitor.outcomes(id=ids[1], outcome=1)
    assert monitor.report()["counts"]["scored"] == 1


def test_timestamps_join_across_python_types():
    monitor = Monitor()
    index = pd.date_range("2024-03-14", periods=3, freq="h", tz="UTC", name="ts")
    monitor.predictions(pd.DataFrame({"point": 1.0, "notes": ["a", 1, None]}, index), source="s")
    for ts in (datetime(2024, 3, 14, tzinfo=UTC), np.datetime64("2024-03-14T01:00"), index[2]):
        monitor.outcomes(ts=ts, outcome=2.0, source="s")
    assert monitor.report()["counts"]["scored"] == 3


def test_a_flat_list_of_probs_is_one_row():
    [answer] = Monitor(temperature=2).answer(probs=[0.9, 0.1])
    assert answer["probs"] == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    ("data", "columns", "expected_message"),
    [
        (None, {"prob": [0.5, 7]}, "row 1, column 'prob'"),
        (None, {"prob": [0.5, 0.5], "outcome": [1]}, "differ in length"),
        (None, {"prob": [0.5, True]}, "row 1, column 'prob'"),
        (None, {"prob": np.zeros((2, 2))}, "column 'prob'"),
        (None, {"prob": object()}, "cannot be a cell"),
        (None, {"point": 1.0, "outcome": np.inf}, "column 'outcome'"),
        (np.zeros(3), {}, "name the column"),
        ([0.5], {}, "name the column"),
    ],
)
def test_invalid_rows_leave_monitor_unchanged(data, columns, expected_message):
    monitor = Monitor()
    with pytest.raises(Refusal, match=expected_message):
        monitor.predictions(data, **columns)
    assert monitor.report()["task"] is None


def test_a_fit_can_be_deployed():
    monitor = Monitor()
    monitor.predictions(logits=LOGITS, outcome=LABELS)
    assert monitor.fit(deploy=True)["deployed"]
    assert monitor.calibration()["temperature"] == pytest.approx(2, rel=0.1)
