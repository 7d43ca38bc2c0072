"""Runs the engine without a server: log replay, fitting, and the in-process `Monitor`."""
