"""Random effects: a diagonal plus terms `Z @ G @ Z.T` with a sparse `Z`."""
