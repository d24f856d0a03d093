"""Minimises the slowest rank's time under each rank's memory. It knows nothing of tables."""
