"""Stage 4: issues conformal sets, intervals and abstentions, and measures their coverage."""
