"""Mirrored memory, on the host or a GPU."""
