"""The engine that hands nodes back to their source framework."""
