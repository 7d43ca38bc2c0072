"""Stage 1: matches outcomes to predictions, pools steps into events and orders the units.

`join.py` is the interface, `state.py` describes the data, and `main_loop.py` is the entry to the
compiled code. Throughout, `output` receives the transitions, and slot 0 means "none".
"""
