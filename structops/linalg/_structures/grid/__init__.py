"""A 2 × 2 grid of blocks."""
