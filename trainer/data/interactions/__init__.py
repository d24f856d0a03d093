"""A log of users and items: each user's history, split for training, validation and evaluation."""
