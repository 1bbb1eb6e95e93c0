"""What the matrix kernels share: vectors, the micro-kernel, panels and the epilogue."""
