"""nvFuser's Python API, recorded into a Program; and a Program, printed or replayed as that API."""
