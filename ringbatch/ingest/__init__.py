"""The one queue before each ring, and the ways into it."""
