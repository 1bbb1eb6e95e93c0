"""Keeps subnormal numbers out of the kernels' multiplications."""
