"""A compiled model as a C library, for programs without Python."""
