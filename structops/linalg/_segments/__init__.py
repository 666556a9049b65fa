"""The dense methods for each segment of a ragged kernel."""
