"""Tests that need heavy extras. `make test-full` runs them, in a process of their own."""
