"""Toeplitz matrices, plus a diagonal."""
