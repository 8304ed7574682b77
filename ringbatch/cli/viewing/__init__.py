"""Shows frames to a person: as a contact sheet, or live in Rerun."""
