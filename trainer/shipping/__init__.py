"""What is done with a finished run: scoring new rows, exporting, and the report."""
