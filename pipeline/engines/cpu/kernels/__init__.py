"""The kernel library. Each family is a folder, with its C and the Python that calls it."""
