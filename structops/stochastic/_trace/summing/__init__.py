"""Summing out, maximising over and drawing listed sites, one at a time."""
