"""`ringbatch demo`: a daemon, a publisher and a model, each in a process of its own."""
