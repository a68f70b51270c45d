"""Models: they validate data, find starts, and wire the other layers together."""
