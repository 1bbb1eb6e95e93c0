"""Determinants, by elimination."""
