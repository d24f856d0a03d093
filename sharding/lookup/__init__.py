"""A lookup: ids go to the owners of their rows, and vectors come back. It works on tables."""
