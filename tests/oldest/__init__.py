"""Tests for the oldest torch, with no FBGEMM and no C extensions. `make test-oldest` runs them."""
