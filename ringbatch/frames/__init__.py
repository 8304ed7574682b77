"""What a frame is, and the checks that every frame passes on its way in. Imports no torch."""
