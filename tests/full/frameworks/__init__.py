"""Training scripts as users write them, which tests/full/test_frameworks.py runs on ranks."""
