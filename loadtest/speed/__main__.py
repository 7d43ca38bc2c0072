"""Measure the service with default settings, and print the tables of docs/performance.md.

python -m loadtest.speed [SECTION ..]
"""

import sys
import tempfile

from loadtest.markdown import print_table
from loadtest.speed import capacity, throughput
from tests.support.server import Server

#: Each function takes a new server and yields a table's rows, starting with its header.
SECTIONS = {
    "headline": throughput.compare_with_peers,
    "shapes": throughput.compare_workloads,
    "widths": throughput.compare_class_counts,
    "ageing": capacity.measure_long_stream,
    "latency": capacity.measure_latency,
    "monitors": capacity.measure_many_monitors,
    "pending": capacity.measure_pending_predictions,
    "start": capacity.measure_startup,
    "replay": capacity.measure_replay,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"Unknown section {', '.join(unknown)}; expected any of {', '.join(SECTIONS)}.")
    for name in sys.argv[1:] or SECTIONS:
        with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
            print_table(SECTIONS[name](server))
            print()
