"""Readers of users' files, and recordings. Imports no torch."""
