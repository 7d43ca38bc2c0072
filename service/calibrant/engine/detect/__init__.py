"""Stage 5: detects drift and missing input, and describes them as signals without wording."""
