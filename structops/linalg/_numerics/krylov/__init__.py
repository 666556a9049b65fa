"""Methods that need only products, and CG's preconditioner."""
