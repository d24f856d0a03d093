"""BERT pretraining."""
