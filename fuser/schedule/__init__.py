"""Stages, segments and launch plans."""
