"""Kronecker products, alone or with a second term."""
