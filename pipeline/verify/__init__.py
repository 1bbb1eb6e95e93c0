"""Verification: the built model runs beside its source, in the source's own framework."""
