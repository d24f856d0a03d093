"""The cache of prepared data, and the worker processes that fill it."""
