"""Convolution of each channel by itself."""
