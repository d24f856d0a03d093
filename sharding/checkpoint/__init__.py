"""Checkpoints on torch.distributed.checkpoint, with raw bytes and JSON in place of pickles."""
