"""Decoding for a daemon. FFmpeg reads what comes from outside, so it runs in processes that may crash or hang."""
