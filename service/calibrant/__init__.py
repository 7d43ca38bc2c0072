"""A streaming calibration monitor for production sensors.

`Client` sends rows to a running service, and `Monitor` is the same engine in this process. Both
are imported lazily, so the client loads no engine.
"""

lazy from calibrant.client import Client, Undelivered
lazy from calibrant.errors import Refusal
lazy from calibrant.offline.monitor import Monitor

__all__ = ["Client", "Monitor", "Refusal", "Undelivered"]
