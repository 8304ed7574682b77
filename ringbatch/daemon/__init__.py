"""Streams behind sockets."""
