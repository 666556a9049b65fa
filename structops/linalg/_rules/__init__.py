"""How each structure is solved, inverted and decomposed: one structure a file."""
