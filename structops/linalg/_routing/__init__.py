"""Which method a matrix gets: how it is read, the table of rules, and `so.explain`."""
