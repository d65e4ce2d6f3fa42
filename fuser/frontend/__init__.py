"""nvFuser's Python API, recorded into a Program."""
