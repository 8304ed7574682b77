"""Streams to MCAP files and back. See docs/recording.md."""
