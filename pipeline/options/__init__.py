"""Stage 1: the options, and their check against the model's signature."""
