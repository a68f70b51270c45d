"""Design matrices."""
