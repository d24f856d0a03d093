"""Prepares click files. This runs in worker processes, so that ranks never load Arrow."""
