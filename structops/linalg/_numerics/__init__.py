"""Numerical methods. They take arrays and functions, and know no operator or report."""
