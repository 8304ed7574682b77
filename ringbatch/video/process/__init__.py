"""What runs in a decoder process. The daemon's end of it is in `ingest/decoding`."""
