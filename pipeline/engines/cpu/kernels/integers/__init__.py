"""What all 8-bit kernels share: the micro-kernel, its weights, and what becomes of its sums."""
