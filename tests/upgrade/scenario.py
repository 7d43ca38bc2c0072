"""The simulated requests that fill the stored fixtures, using only the public HTTP API.

`send_before_snapshot` ends up in snapshots, and `send_after_snapshot` in the journal after them.
`send_after_upgrade` continues from there, on the writing release and on the current code.
"""

import json

import numpy as np

SETTINGS = {
    "binary": {"abstain": {"quantile": 0.8}},
    "multiclass": {"classes": ["a", "b", "c"]},
    "gaussian": {},
    "quantile": {"conformal": {"method": "aci"}},
    "interval": {"conformal": {"method": "split"}},
    "point": {"window": {"every": "10m", "blocks": 4}},
    "events": {"events": {"pooling": "learned"}},
}
_QUERIES = ("", "/blocks", "/segments", "/alerts", "/risk-coverage", "/calibration")


def write_config(path, pager, chat):
    """Write a config file with two webhook receivers, and return the flags that use it."""
    receivers = [
        {"name": "pager", "url": pager.url},
        {"name": "chat", "url": chat.url, "severities": ["warning", "info"]},
    ]
    path.write_text(json.dumps({"receivers": receivers, "monitors": {"preset": {"coverage": 0.8}}}))
    return "--config", path


def simulate_rows(name, seed, row_count=600, factor=1.0):
    """Return labelled rows for the monitor `name`, overconfident by `factor`."""
    random = np.random.RandomState(seed)  # its streams are fixed across numpy versions
    rows = []
    for index in range(row_count):
        row = {"ts": 1_700_000_000 + 3_000 * seed + index, "source": f"s{index // 2 % 2}"}
        if name == "multiclass":
            logits = random.normal(0, 1.5, 3).round(1)
            outcome = "abc"[(logits + random.gumbel(size=3)).argmax()]
            row |= {"logits": (factor * logits).tolist(), "outcome": outcome}
        elif name in ("binary", "events", "deleted"):
            logit = round(random.normal(0, 2), 1)
            row |= {"logit": factor * logit, "outcome": bool(random.logistic() < logit)}
        else:
            mean = round(random.normal(), 1)
            row["outcome"] = round(random.normal(mean, factor), 1)
            row |= {
                "gaussian": {"mean": mean, "std": 1},
                "quantile": {"q_0.05": mean - 1.65, "q_0.5": mean, "q_0.95": mean + 1.65},
                "interval": {"lower": mean - 1.65, "upper": mean + 1.65},
                "point": {"point": mean},
            }[name]
        if name == "events":
            row |= {"event": f"{seed}-{index // 2}", "end": index % 2 == 1}
        rows.append(row)
    return rows


def call_api(http, method, path, body=None, **options):
    response = http.request(method, f"/v1/monitors/{path}", json=body, **options)
    assert response.is_success, response.text
    return response.json() if response.content else None


def post_rows(http, name, *arguments, **options):
    call_api(http, "POST", f"{name}/predictions", simulate_rows(name, *arguments, **options))


def post_pending_rows(http, name, seed):
    """Post a prediction and a step of an open event, without outcomes and under a key."""
    rows = [
        {key: value for key, value in row.items() if key not in ("outcome", "event", "end")}
        for row in simulate_rows(name, seed, 2)
    ]
    rows[0]["id"], rows[1]["event"] = f"id-{seed}", f"event-{seed}"
    headers = {"idempotency-key": f"key-{seed}"}
    return call_api(http, "POST", f"{name}/predictions?answer=true", rows, headers=headers)


def send_before_snapshot(http):
    for name, settings in SETTINGS.items():
        call_api(http, "PUT", name, settings)
        post_rows(http, name, 0)
        post_pending_rows(http, name, 1)
    for name, method in (("multiclass", "platt"), ("quantile", "map"), ("events", "temperature")):
        path = f"{name}/calibration/fit?deploy=true&method={method}"
        fit = call_api(http, "POST", path, simulate_rows(name, 2, 1_000))
        if not fit["deployed"]:
            call_api(http, "PUT", f"{name}/calibration", fit["calibration"])
    call_api(http, "PUT", "interval/silence", {"until": "2096-01-01T00:00:00Z"})
    for name in ("binary", "gaussian", "interval", "deleted"):
        post_rows(http, name, 3, 3_000, factor=4)


def send_after_snapshot(http):
    post_rows(http, "gaussian", 4, factor=4)
    call_api(http, "PUT", "gaussian/calibration", {"scale": 4})
    call_api(http, "PATCH", "point", {"coverage": 0.8})
    call_api(http, "DELETE", "deleted")
    for name in SETTINGS:
        factor = 1 if name in ("point", "events") else 4
        for seed in (5, 6):
            post_rows(http, name, seed, 600 if factor == 1 else 1_500, factor=factor)
        post_pending_rows(http, name, 7)


def send_after_upgrade(http):
    """Repeat the keyed requests, label the pending rows and post more. Return the receipts."""
    receipts = {}
    for name in SETTINGS:
        label = {"source": "s0", "outcome": simulate_rows(name, 0, 1)[0]["outcome"]}
        keys = [{"id": f"id-{seed}"} for seed in (1, 7)]
        keys += [{"event": f"event-{seed}", "end": True} for seed in (1, 7)]
        receipts[name] = [
            *(post_pending_rows(http, name, seed) for seed in (1, 7)),
            call_api(http, "POST", f"{name}/outcomes", [label | key for key in keys]),
        ]
        post_rows(http, name, 8, factor=4)
        receipts[name].append(post_pending_rows(http, name, 9))
    return receipts


def read_monitors(http):
    """Return the list of monitors, and every query's reply for each."""
    listed = http.get("/v1/monitors").json()
    paths = [each["name"] + query for each in listed["monitors"] for query in _QUERIES]
    return {"list": listed} | {path: call_api(http, "GET", path) for path in paths}
