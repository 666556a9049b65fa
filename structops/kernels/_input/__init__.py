"""How the points that a user gives become the arrays that a kernel computes with."""
