"""Smaller fusions for the minimizer to try."""
