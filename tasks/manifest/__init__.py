"""Manifests: what a batch is to build."""
