"""Tuning: timing the candidates of a model's problems, for the bank."""
