"""Bilinear pooling over regions of an image."""
