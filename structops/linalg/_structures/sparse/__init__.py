"""Sparse matrices with known positions: multifrontal Cholesky, or a division if all is diagonal."""
