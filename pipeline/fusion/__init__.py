"""Stage 4: joins nodes into library kernels, loop chains and framework functions."""
