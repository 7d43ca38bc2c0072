"""Stage 2: applies the deployed calibration to units, and fits new calibrations."""
