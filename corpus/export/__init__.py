"""An entry as something to hand on: a standalone script, a report to file, or what the fuser makes of it."""

from corpus.export.issue import as_issue
from corpus.export.plans import as_cuda, as_plan
from corpus.export.scripts import as_script, as_torch, script_for

__all__ = ["as_cuda", "as_issue", "as_plan", "as_script", "as_torch", "script_for"]
