"""From packets to images. Nothing here knows which process it runs in."""
