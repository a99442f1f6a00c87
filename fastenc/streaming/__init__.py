"""Live streams: framing them, and serving many at once."""
