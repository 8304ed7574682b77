"""Point cloud files, as tables of named columns."""
