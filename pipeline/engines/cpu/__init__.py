"""The native engine: kernels and generated vector loops."""
