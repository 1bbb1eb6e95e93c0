"""The tile unit of Intel's CPUs, and fp32 products on it."""
