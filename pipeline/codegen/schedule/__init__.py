"""Decides which tensors reach memory and how they lie there, and turns the rest into loops."""
