"""8-bit products with a constant matrix."""
