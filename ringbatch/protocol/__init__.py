"""What travels between processes. Imports no torch."""
