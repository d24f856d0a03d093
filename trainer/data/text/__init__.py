"""Masked sentence pairs for BERT, prepared from plain text."""
