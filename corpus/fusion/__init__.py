"""Fusion cases to JSON and back, and whether one that was read is valid."""
