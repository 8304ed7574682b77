"""Matches the batches of several consumers by stamp."""
