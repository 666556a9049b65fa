"""Each structure in one place: its rule, its factor, and its roots and spectrum."""
