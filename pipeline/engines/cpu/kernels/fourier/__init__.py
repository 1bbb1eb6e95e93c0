"""The discrete Fourier transform, of any length."""
