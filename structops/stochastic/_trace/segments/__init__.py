"""Plates and scans over the elements of segments, with nothing padded."""
