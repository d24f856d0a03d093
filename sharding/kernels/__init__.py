"""Lookup and update kernels: FBGEMM where it applies, plain torch ops elsewhere."""
