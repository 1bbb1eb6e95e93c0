"""The loop IR, its rendering as C, the kernel library and the toolchain."""
