"""Retrieval and next-item models, which rank a whole catalogue for each user."""
