"""Products with a constant matrix."""
