"""Glue to other libraries, each of which is optional."""
