"""Torch programs: straight lines of operator calls, as they stand before functionalization and decomposition."""
