"""The keys of streams of random numbers."""
