"""Sorting, and the suppression of boxes that builds on it."""
