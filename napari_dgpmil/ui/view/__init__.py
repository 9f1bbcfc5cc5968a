"""What the canvas shows: the active scan in one plane, its overlays and annotations, and the mouse tools."""
