"""`[cameras.NAME]`: IP cameras, V4L2 devices and looping files, which the daemon opens and keeps open."""
