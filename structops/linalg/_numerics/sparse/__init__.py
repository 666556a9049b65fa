"""Sparse Cholesky: the analysis of a pattern in NumPy, and the sweeps over its fronts in JAX."""
