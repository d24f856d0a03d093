"""Building blocks of dense models. They know nothing of ranks."""
