"""Observations for a policy: the rows of several streams at one moment."""
