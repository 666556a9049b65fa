"""The blocks of a ragged kernel, by a dense method for each segment."""
