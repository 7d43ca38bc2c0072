"""The CUSUM detector of miscalibration. docs/alarm-method.md gives the method."""
