"""Constant operands, laid out at compile time for the kernel library."""
