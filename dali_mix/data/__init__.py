"""Data sets: an index gives an image's path or bytes, and its label. Nothing here is random."""
