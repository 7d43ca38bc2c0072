"""Measures the CPU time and memory of processes."""

import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil


@dataclass
class Elapsed:
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0


@contextmanager
def measure_time(*pids):
    """Yield an `Elapsed` that is filled in when the block exits.

    CPU time is user plus system time, summed over all threads of the processes `pids`.
    """
    elapsed, cpu_start, wall_start = Elapsed(), _get_cpu_seconds(pids), time.perf_counter()
    yield elapsed
    elapsed.cpu_seconds = _get_cpu_seconds(pids) - cpu_start
    elapsed.wall_seconds = time.perf_counter() - wall_start


def get_rss_megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def _get_cpu_seconds(pids):
    cpu_times = (psutil.Process(pid).cpu_times() for pid in pids)
    return sum(each.user + each.system for each in cpu_times)
