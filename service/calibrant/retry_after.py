"""Parses the `Retry-After` header of RFC 9110, for the client and for webhooks."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime


def parse_retry_after(value: str) -> float:
    """Return the delay in seconds from a number or an HTTP date, or 0 for any other `value`."""
    if value.isdecimal():
        return float(value)
    try:
        date = parsedate_to_datetime(value)
    except ValueError, OverflowError:
        return 0.0
    # An HTTP date is in UTC, although the asctime form does not say so.
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
