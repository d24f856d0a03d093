"""Reads workload files, and shows plans as text and HTML."""
