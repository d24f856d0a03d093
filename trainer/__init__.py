"""Data, models, the training loop and the run folder."""
