"""Scores of a model over the rows of all ranks. Each is exact, whatever the world size."""
