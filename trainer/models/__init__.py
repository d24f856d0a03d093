"""Models, which know nothing of ranks, and how each is trained and scored."""
