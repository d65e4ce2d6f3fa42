"""Interval arithmetic over tensors: for each element, every value that a correct implementation could give."""
