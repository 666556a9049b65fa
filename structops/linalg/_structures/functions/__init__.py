"""Functions of a matrix: any function of a symmetric one, and the exponential of any."""
