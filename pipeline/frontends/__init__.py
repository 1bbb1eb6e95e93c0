"""Importers, which meet in one graph."""
