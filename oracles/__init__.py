"""Is this result right, and if not, which failure is it?"""
