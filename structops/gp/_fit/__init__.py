"""`so.gp.fit`: from a table and a kernel to hyperparameters and predictions."""
