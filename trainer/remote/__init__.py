"""Object storage: data to read, checkpoints to mirror, and outputs to write."""
