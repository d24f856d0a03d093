"""Random input for the C code's wrappers and for our parsers.

`python -m tests.fuzz` runs the targets under AddressSanitizer, and test_seeded.py without it.
"""
