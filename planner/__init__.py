"""Decides where each piece of each table lives. Never imports torch."""
