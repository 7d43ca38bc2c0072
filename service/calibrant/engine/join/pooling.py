"""Pools an event's steps into one prediction, and their labels into one outcome.

`event` is an `EVENT`, and `accumulators` is its row of `ACCUMULATOR`. `step` holds one step's raw
values: a single value for a binary task, which nevertheless has two accumulators.
"""

import math

from calibrant.engine.join.state import LAST, MAX
from calibrant.kernels.arrays import Floats, Struct, Structs
from calibrant.kernels.jit import inline, noinline
from calibrant.stats.probability import MIN_PROBABILITY

#: Keeps the logarithm of a pooled probability finite.
_MIN_LOG_ARGUMENT = 1e-300


@inline
def reset_event(event: Struct, accumulators: Structs) -> None:
    event["step_count"] = event["label_count"] = event["unlabelled_count"] = 0
    event["label_sum"], event["last_label_ts"] = 0.0, -math.inf
    event["is_open"], event["was_closed"], event["is_all_logits"] = False, False, True
    for k in range(len(accumulators)):
        accumulator = accumulators[k]
        accumulator["sum"], accumulator["max"], accumulator["min"] = 0.0, -math.inf, math.inf
        accumulator["labelled_value"] = accumulator["vote_count"] = accumulator["last_vote"] = 0


@noinline
def _compute_log_sum_exp(logits: Floats) -> float:
    max_logit, total = logits[0], 0.0
    for k in range(len(logits)):
        max_logit = max(max_logit, logits[k])
    for k in range(len(logits)):
        total += math.exp(logits[k] - max_logit)
    return float(max_logit + math.log(total))


@noinline
def compute_probability(step: Floats, is_logit: bool, k: int, log_sum_exp: float) -> float:
    """Return the raw probability of class `k`. `log_sum_exp` is of `step`, or NaN to compute it."""
    if len(step) == 1:
        if is_logit:
            return 1.0 / (1.0 + math.exp(-step[0] if k else step[0]))
        return float(step[0] if k else 1.0 - step[0])
    if is_logit:
        normaliser = _compute_log_sum_exp(step) if math.isnan(log_sum_exp) else log_sum_exp
        return math.exp(step[k] - normaliser)
    return float(step[k])


@noinline
def accumulate_step(
    event: Struct, accumulators: Structs, step: Floats, is_logit: bool, class_count: int
) -> None:
    event["step_count"] += 1
    event["is_all_logits"] &= is_logit
    log_sum_exp = _compute_log_sum_exp(step) if is_logit and len(step) > 1 else math.nan
    for k in range(len(accumulators)):
        accumulator = accumulators[k]
        value = compute_probability(step, is_logit, k, log_sum_exp) if class_count else step[k]
        accumulator["sum"] += value
        accumulator["max"] = max(accumulator["max"], value)
        accumulator["min"] = min(accumulator["min"], value)


@noinline
def pool_steps(event: Struct, accumulators: Structs, use_max: bool, output: Floats) -> bool:
    """Write the steps' mean or normalised maximum to `output`, and return whether it is logits.

    It is logits if every step was, so that an extreme logit is not clipped like a probability.
    """
    is_logit = bool(event["is_all_logits"])
    if len(output) < len(accumulators):  # a binary task
        negative, positive = accumulators[0]["sum"], accumulators[1]["sum"]
        divisor = float(event["step_count"])
        if use_max:
            negative, positive, divisor = accumulators[0]["min"], accumulators[1]["max"], 1.0
        output[0] = (
            _compute_log(positive) - _compute_log(negative) if is_logit else positive / divisor
        )
        return is_logit
    divisor = 0.0 if use_max else float(event["step_count"])
    for k in range(len(output)):
        output[k] = accumulators[k]["max"] if use_max else accumulators[k]["sum"]
        divisor += output[k] if use_max else 0.0
    for k in range(len(output)):
        output[k] = _compute_log(output[k] / divisor) if is_logit else output[k] / divisor
    return is_logit


@inline
def _compute_log(p: float) -> float:
    return math.log(max(p, _MIN_LOG_ARGUMENT))


@inline
def _compute_logit(p: float, is_binary: bool) -> float:
    """Return the clipped log-odds for a binary task, else the clipped log-probability."""
    return math.log(max(p, MIN_PROBABILITY)) - (
        math.log(max(1.0 - p, MIN_PROBABILITY)) if is_binary else 0.0
    )


@noinline
def write_pooling_features(
    accumulators: Structs, step_count: int, last_step: Floats, is_logit: bool, output: Floats
) -> None:
    """Fill `output`, of shape (width, `POOLING_FEATURES`).

    If `step_count` is 0, the unit is `last_step` alone and `accumulators` is not read.
    """
    is_binary = len(last_step) == 1
    log_sum_exp = _compute_log_sum_exp(last_step) if is_logit and not is_binary else math.nan
    for k in range(len(output)):
        class_index = k + is_binary
        p = compute_probability(last_step, is_logit, class_index, log_sum_exp)
        mean = maximum = minimum = last = _compute_logit(p, is_binary)
        if step_count:
            accumulator = accumulators[class_index]
            mean = _compute_logit(accumulator["sum"] / step_count, is_binary)
            maximum = _compute_logit(accumulator["max"], is_binary)
            minimum = _compute_logit(accumulator["min"], is_binary)
        output[k, 0], output[k, 1], output[k, 2], output[k, 3] = mean, maximum, minimum, last
        output[k, 4] = math.log(max(step_count, 1))


@noinline
def accumulate_label(
    header: Struct,
    event: Struct,
    accumulators: Structs,
    step: Floats,
    ts: float,
    label: float,
    previous_label: float,
) -> None:
    """Add the `label` of the step at `ts`. It replaces `previous_label` unless that is NaN."""
    config, counters = header["config"], header["counters"]
    is_replacement = not math.isnan(previous_label)
    if not config["class_count"]:
        if event["label_count"] and not is_replacement and label != event["last_label"]:
            counters["has_step_outcomes"] = True
        for k in range(len(accumulators)):
            if config["pooling"] != LAST:
                accumulators[k]["labelled_value"] += 0.0 if is_replacement else step[k]
            elif ts >= event["last_label_ts"]:
                accumulators[k]["labelled_value"] = step[k]
    event["label_count"] += not is_replacement
    event["label_sum"] += label - (previous_label if is_replacement else 0.0)
    if ts >= event["last_label_ts"]:
        event["last_label"], event["last_label_ts"] = label, ts
    if config["class_count"]:
        if is_replacement:
            accumulators[int(previous_label)]["vote_count"] -= 1
        counters["votes"] += 1
        accumulators[int(label)]["vote_count"] += 1
        accumulators[int(label)]["last_vote"] = counters["votes"]


@inline
def exclude_unlabelled_steps(
    header: Struct, event: Struct, accumulators: Structs, last_step: Floats
) -> None:
    """If numeric outcomes are per step, restrict the pooled forecast to the labelled steps."""
    config, label_count, step_count = header["config"], event["label_count"], event["step_count"]
    is_partly_labelled = 0 < label_count < step_count
    if is_partly_labelled and header["counters"]["has_step_outcomes"] and not config["class_count"]:
        for k in range(len(accumulators)):
            labelled_value = accumulators[k]["labelled_value"]
            if config["pooling"] == LAST:
                last_step[k] = labelled_value
            else:
                accumulators[k]["sum"] = labelled_value * step_count / label_count


@noinline
def pool_labels(config: Struct, event: Struct, accumulators: Structs) -> float:
    """Return the outcome that the steps' labels pool to, or NaN if there are none.

    Unless the pooling is LAST or a binary MAX, it is the mean of numbers or the plurality of
    classes. The most recent vote breaks a tie.
    """
    if not event["label_count"]:
        return math.nan
    if config["pooling"] == LAST:
        return float(event["last_label"])
    if not config["class_count"]:
        return float(event["label_sum"] / event["label_count"])
    if config["pooling"] == MAX and config["class_count"] == 2:
        return 1.0 if accumulators[1]["vote_count"] else 0.0
    winner = 0
    for k in range(1, len(accumulators)):
        margin = accumulators[k]["vote_count"] - accumulators[winner]["vote_count"]
        is_more_recent = accumulators[k]["last_vote"] > accumulators[winner]["last_vote"]
        if margin > 0 or (margin == 0 and is_more_recent):
            winner = k
    return float(winner)
