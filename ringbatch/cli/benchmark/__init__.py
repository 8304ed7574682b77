"""Measures ringbatch beside the ceilings of this machine and the ways in which users batch frames by hand."""
