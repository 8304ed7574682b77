"""Readers that turn files into frames of a stream. Imports no torch."""
