"""The sending side. Imports no torch."""
