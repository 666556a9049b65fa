"""A matrix with terms of low rank."""
