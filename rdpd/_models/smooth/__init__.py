"""Additive models: spline terms, their initial fit and their bands, and normal regression on them."""
