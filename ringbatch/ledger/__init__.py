"""Which bytes hold which frame, and who may read them. Plain state: no I/O, no clock, no torch."""
