"""The daemon's end of its decoder processes, whose own code is in `video/process`."""
