"""Minimization of the check loss, for quantile and smooth models."""
