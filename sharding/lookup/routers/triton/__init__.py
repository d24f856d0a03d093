"""The router for GPUs, in Triton. Only `choice.py` imports it, since Triton is an extra."""
