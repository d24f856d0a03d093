"""Table kernels for GPUs, in Triton. Only `choice.py` imports them, since Triton is an extra."""
