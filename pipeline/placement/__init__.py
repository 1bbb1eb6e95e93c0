"""Stage 3: gives each node to the cheapest engine that takes it."""
