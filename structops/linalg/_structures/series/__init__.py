"""Exact methods in linear time for kernels on times that are state-space models."""
