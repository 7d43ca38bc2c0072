"""Replaces the CUSUM detector's behaviour in a server process, as a later release would.

`OTHER_DETECTOR` selects how: "silent" never signals, "delayed" skips its first batch, "eager"
raises and clears an extra signal, and "discarded" has a migration that drops its stored state.
"""

import os
import sys

from calibrant.engine.detect.cusum.detector import CusumDetector
from calibrant.engine.detect.signals import Detection, HighEce, Signal
from calibrant.store import migrations

mode, update = os.environ["OTHER_DETECTOR"], CusumDetector.update
print(f"detector: {mode}", file=sys.stderr)


def update_after_first_batch(self, *arguments):
    is_first, self.has_skipped = not hasattr(self, "has_skipped"), True
    return () if is_first else update(self, *arguments)


def update_and_signal_first(self, *arguments):
    if not hasattr(self, "has_signalled"):
        self.has_signalled = True
        yield Detection(signals=(Signal("high_ece", HighEce(ece=0.5, limit=0.1)),), stop_index=1)
        yield Detection(cleared_kinds=("high_ece",), stop_index=1)
    yield from update(self, *arguments)


if mode == "delayed":
    CusumDetector.update = update_after_first_batch
elif mode == "eager":
    CusumDetector.update = update_and_signal_first
else:
    migrations.STEPS["cusum", CusumDetector.schema_version] = lambda state: None
if mode == "silent":
    CusumDetector.update = lambda *_: ()
