"""Click models, built in or a user's own: from rows of ids and numbers to one output a label."""
