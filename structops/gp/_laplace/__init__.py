"""Laplace's approximation, for any likelihood on any Gaussian prior."""
