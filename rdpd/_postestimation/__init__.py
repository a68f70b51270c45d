"""Prediction, row diagnostics, summaries of draws and hypothesis tests."""
