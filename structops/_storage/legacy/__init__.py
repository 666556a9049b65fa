"""The reader of versions 1 and 2. It describes files that exist, so it is frozen."""
