"""A block-diagonal matrix, block by block."""
