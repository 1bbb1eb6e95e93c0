"""Writes scheduled tasks as C. No name or text from a model ever reaches it."""
