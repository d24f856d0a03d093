"""Collectives, over torch's backend or through shared memory."""
