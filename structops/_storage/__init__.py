"""Saving and loading pytrees. A file holds what the user gave, and the rest is made again."""
