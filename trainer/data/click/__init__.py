"""Rows for click models: synthetic, or prepared from files."""
