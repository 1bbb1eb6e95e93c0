"""Direct convolution, and the arguments that all the convolution kernels share."""
