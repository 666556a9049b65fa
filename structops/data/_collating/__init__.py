"""From samples to one batch."""
