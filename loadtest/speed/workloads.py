"""Simulated, calibrated rows in the shapes that users post.

A workload is a function of a random generator and an array of row indexes. It returns the columns
to post, by endpoint.
"""

import numpy as np
from scipy.special import expit, ndtri, softmax

from loadtest.encoding import JSON, encode_columns
from loadtest.speed.load import encode_request

START_TIME = 1_700_000_000


def draw_binary_columns(rng, indexes):
    prob = expit(rng.normal(0, 2.5, len(indexes))).round(4)
    outcome = (rng.random(len(indexes)) < prob).astype(int)
    return {"ts": START_TIME + indexes, "prob": prob, "outcome": outcome}


def draw_binary(rng, indexes):
    return {"predictions": draw_binary_columns(rng, indexes)}


def draw_late_outcomes(rng, indexes):
    """Each prediction has an id, and its outcome follows in a separate request."""
    columns, ids = draw_binary_columns(rng, indexes), np.char.add("p-", indexes.astype(str))
    outcomes = {"id": ids, "outcome": columns.pop("outcome")}
    return {"predictions": {"id": ids, **columns}, "outcomes": outcomes}


def draw_unlabelled(rng, indexes):
    return {"predictions": draw_late_outcomes(rng, indexes)["predictions"]}


def draw_events(rng, indexes):
    """Events of ten identical steps."""
    columns, first_steps = draw_binary_columns(rng, indexes), np.arange(len(indexes)) // 10 * 10
    columns |= {name: columns[name][first_steps] for name in ("prob", "outcome")}
    return {"predictions": {"event": indexes // 10, **columns, "end": indexes % 10 == 9}}


def draw_many_sources(rng, indexes):
    names = np.char.add("sensor-", rng.integers(10_000, size=len(indexes)).astype(str))
    return {"predictions": {"source": names, **draw_binary_columns(rng, indexes)}}


def draw_text_timestamps(rng, indexes):
    ts = np.datetime_as_string((START_TIME + indexes).astype("datetime64[s]"), timezone="UTC")
    return {"predictions": draw_binary_columns(rng, indexes) | {"ts": ts}}


def draw_gaussian(rng, indexes):
    mean, std = rng.normal(20, 5, len(indexes)).round(2), rng.uniform(1, 2, len(indexes)).round(2)
    ts, outcome = START_TIME + indexes, rng.normal(mean, std).round(2)
    return {"predictions": {"mean": mean, "std": std, "ts": ts, "outcome": outcome}}


def draw_quantiles(rng, indexes):
    columns = draw_gaussian(rng, indexes)["predictions"]
    mean, std = columns.pop("mean"), columns.pop("std")
    quantiles = {f"q_{tau}": (mean + ndtri(tau) * std).round(2) for tau in (0.05, 0.5, 0.95)}
    return {"predictions": quantiles | columns}


def draw_multiclass(rng, indexes, class_count):
    logits = rng.normal(0, 3, (len(indexes), class_count)).round(2)
    outcome = (softmax(logits, axis=1).cumsum(1) < rng.random((len(indexes), 1))).sum(1)
    return {"predictions": {"ts": START_TIME + indexes, "logits": logits, "outcome": outcome}}


def build_requests(
    workload, path, batch_size, batch_count, content_type=JSON, *, seed=0, unwrap_single_row=True
):
    """Return one encoded request per batch and endpoint. `{}` in `path` becomes the endpoint."""
    rng, requests = np.random.default_rng(seed), []
    for start in range(0, batch_size * batch_count, batch_size):
        for endpoint, columns in workload(rng, np.arange(start, start + batch_size)).items():
            body = encode_columns(columns, content_type, unwrap_single_row=unwrap_single_row)
            requests.append(encode_request(path.format(endpoint), body, content_type))
    return requests
