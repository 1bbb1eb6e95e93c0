"""The graph that the stages exchange."""
