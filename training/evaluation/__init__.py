"""Predictions, metrics and the evaluation report."""
