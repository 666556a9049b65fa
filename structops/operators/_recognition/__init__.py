"""Structure that no class states, found from types and shapes alone."""
