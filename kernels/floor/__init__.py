"""A kernel that only moves bytes: the yardstick for the others."""
