"""`ringbatch doctor`: whether this machine can run a daemon, and how to mend it if not."""
