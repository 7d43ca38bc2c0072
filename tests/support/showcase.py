"""Simulated monitors that together cover every task, state and card of the dashboard."""

import numpy as np
from scipy.special import expit, ndtri, softmax

START_TIME = 1_790_000_000
#: A name that would execute or break the page if HTML, script or template escaping were missing.
INJECTION_TEXT = '<img src=x onerror="window.injected=1">\'"\\ </script> {{7*7}}'


def create_monitors(http):
    """Create the monitors through the client `http`."""
    monitors = _draw_monitors(np.random.default_rng(3))
    for name, (settings, columns) in monitors.items():
        http.put(f"/v1/monitors/{name}", json=settings).raise_for_status()
        if columns:
            reply = http.post(f"/v1/monitors/{name}/predictions", json=build_rows(columns))
            reply.raise_for_status()


def build_rows(columns):
    """Return row dicts, with timestamps one minute apart."""
    lists = {name: np.asarray(column).tolist() for name, column in columns.items()}
    return [
        {"ts": START_TIME + 60 * index, **dict(zip(lists, row, strict=True))}
        for index, row in enumerate(zip(*lists.values(), strict=True))
    ]


def draw_binary_columns(rng, temperatures, sources=("s1",)):
    """Return columns in which row i is calibrated at `temperatures[i]`."""
    true_logits = rng.normal(0, 2.5, len(temperatures))
    return {
        "source": np.resize(sources, len(temperatures)),
        "logit": true_logits * temperatures,
        "outcome": rng.random(len(temperatures)) < expit(true_logits),
    }


def _draw_monitors(rng, n=12_000):
    """Return (settings, columns) by monitor name."""
    is_drifted = np.arange(n) >= 0.6 * n
    signal = 50 + 10 * np.sin(np.arange(n) / 200)
    std = rng.uniform(1, 3, n)
    noise = rng.normal(0, std)
    logits = rng.normal(0, 2, (n, 4))
    labels = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
    ward_names = [f"ward-{letter}" for letter in "abcde"]
    pump_names = [INJECTION_TEXT, *(f"pump-{number}" for number in range(1, 12))]
    pump_temperatures = np.resize([2.0] + [1.0] * 11, 5 * n)
    levels = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
    return {
        "fall-detector": (
            {"classes": ["ok", "fall"]},
            draw_binary_columns(rng, np.where(is_drifted, 1.8, 1), ward_names),
        ),
        "pumps": ({}, draw_binary_columns(rng, pump_temperatures, pump_names)),
        "activity": (
            {"classes": [INJECTION_TEXT, "walk", "run", "sit"], "abstain": {"threshold": 0.45}},
            {"logits": logits, "outcome": labels},
        ),
        "turbine-nox": (
            {},
            {"mean": signal, "std": std, "outcome": signal + noise * (1 + 0.7 * is_drifted)},
        ),
        "air-quality": (
            {},
            {f"q_{level}": signal + std * ndtri(level) for level in levels}
            | {"horizon": np.resize([1, 6, 24], n), "outcome": signal + noise},
        ),
        "tank-level": (
            {},
            {"lower": signal - 1.645 * std, "upper": signal + 1.645 * std}
            | {"outcome": signal + noise + 2 * is_drifted},
        ),
        "temperature": ({}, {"point": signal, "outcome": signal + noise}),
        "just-started": ({}, draw_binary_columns(rng, np.ones(60))),
        "unlabelled": ({}, {"id": np.arange(40), "prob": rng.random(40)}),
        "unused": ({}, None),
    }
