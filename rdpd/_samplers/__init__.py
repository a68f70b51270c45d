"""Samplers, which draw from a `Target`."""
