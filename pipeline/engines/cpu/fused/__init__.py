"""The operators that the CPU's fusion rules make."""
