"""Turns the files of a log into its prepared form, in bounded memory."""
