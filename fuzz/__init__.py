"""The search: grammar, targets, campaigns and the command line."""
