"""Keras's two formats, which become SavedModels."""
