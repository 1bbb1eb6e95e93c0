"""The engine for arithmetic on sizes."""
