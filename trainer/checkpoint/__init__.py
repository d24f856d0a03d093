"""A run's checkpoints: saving, keeping, resuming and warm starts."""
