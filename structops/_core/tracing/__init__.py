"""Reading, comparing and changing the programs that JAX traces from functions."""
