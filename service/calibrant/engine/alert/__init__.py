"""Stage 6: turns signals into advice, incidents and webhook notices."""
