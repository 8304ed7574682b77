"""The `ringbatch` command."""
