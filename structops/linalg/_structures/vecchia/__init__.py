"""Vecchia's approximation, and the graph of neighbours that it needs."""
