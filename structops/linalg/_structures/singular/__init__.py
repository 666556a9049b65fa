"""Singular values, and least squares."""
