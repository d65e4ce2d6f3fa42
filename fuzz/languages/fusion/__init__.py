"""Fusions: what a FusionDefinition can say."""
