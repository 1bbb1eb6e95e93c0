"""Runs models of a foreign target under qemu-user, so that they can be verified."""
