"""Readers of table files. Each gives a header, and blocks of rows that parse independently."""
