"""Compare the CPU time of a temperature fit with scikit-learn's, on the same simulated logits.

python -m loadtest.temperature
"""

import time
import timeit

import numpy as np
from sklearn.calibration import _TemperatureScaling

from calibrant.stats.calibrators import fit_temperature
from loadtest.markdown import print_table

UNIT_COUNT, CLASS_COUNT = 100_000, 10


def measure_milliseconds(function) -> float:
    """Return the minimum CPU time of five calls."""
    return 1e3 * min(timeit.repeat(function, timer=time.process_time, number=1, repeat=5))


def compare_fits(temperature: float) -> list[str]:
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2 * temperature, (UNIT_COUNT, CLASS_COUNT))
    # The Gumbel-max trick samples from softmax(logits / temperature).
    labels = (logits / temperature + rng.gumbel(size=logits.shape)).argmax(axis=1).astype(np.int32)
    # What CalibratedClassifierCV(method="temperature") fits, without the wrapper's overhead.
    scaler = _TemperatureScaling()
    calibrant_ms = measure_milliseconds(lambda: fit_temperature(logits, labels))
    sklearn_ms = measure_milliseconds(lambda: scaler.fit(logits, labels))
    difference = abs(fit_temperature(logits, labels).value - 1 / scaler.beta_)
    times = f"{calibrant_ms:.0f} ms", f"{sklearn_ms:.0f} ms", f"{calibrant_ms / sklearn_ms:.2f}"
    return [str(temperature), *times, f"{difference:.0e}"]


if __name__ == "__main__":
    header = ["True temperature", "calibrant", "scikit-learn", "Ratio", "Difference"]
    print_table([header, *map(compare_fits, (0.5, 1.0, 2.0, 5.0))])
