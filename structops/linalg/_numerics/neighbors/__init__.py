"""The search for neighbours, and the regression of each variable on its own."""
