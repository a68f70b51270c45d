"""Regression on a user's mean function."""
