"""Manifests that are submitted by the clock, and the channels that they release to."""
