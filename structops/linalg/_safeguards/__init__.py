"""A method computes, and this judges: refining, checking and falling back, written once."""
