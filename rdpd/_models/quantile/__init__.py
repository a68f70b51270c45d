"""Quantile regression on the asymmetric Laplace likelihood."""
