"""Convolutions in a row that run as one call, a line of the image at a time."""
