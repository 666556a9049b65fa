"""A matrix that is known by its products: CG, GMRES, and the root and eigenpairs by iteration."""
