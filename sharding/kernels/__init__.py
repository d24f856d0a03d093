"""Lookup and update kernels: fused ones where they apply, plain torch ops elsewhere."""
