"""From packets to pictures: the one decoder, the reading of cameras, and the process in which a daemon has both."""
