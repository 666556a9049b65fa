"""Where a model's costs jump or have a kink as a draw moves."""
