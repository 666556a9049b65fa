"""A matrix that is formed: Cholesky, LU and eigenvectors."""
