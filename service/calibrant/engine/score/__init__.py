"""Stage 3: accumulates scored units into the window, the total and the history."""
