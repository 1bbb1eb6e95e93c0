"""What can be done with a compiled model, apart from running it."""
