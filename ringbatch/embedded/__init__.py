"""A ring inside the user's own process, with no daemon."""
