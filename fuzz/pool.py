"""The public names of the workers."""

from fuzz.workers.pool import Job, Outcome, Pool

__all__ = ["Job", "Outcome", "Pool"]
