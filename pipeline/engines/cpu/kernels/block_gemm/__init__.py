"""Products with weights of a few bits, which have a scale for each block."""
