"""Softmax and its logarithm, along rows."""
