"""Smaller torch programs for the minimizer to try. An edit may be hopeful, since eager checks each result."""

from corpus.pytorch.case import TorchCase
from corpus.pytorch.validity import check_case
from fuser import FusionError
from fuzz.languages.edits import Candidate, Edit, Pass
from fuzz.languages.pytorch.shrinking import arguments, graph, tensors
from fuzz.languages.pytorch.shrinking.subject import Subject, pruned

__all__ = ["PASSES", "candidate", "edited"]

PASSES = (
    Pass(graph.calls_and_settings),
    Pass(graph.outputs),
    Pass(graph.cuts),
    Pass(graph.bypasses),
    Pass(graph.gradients),
    Pass(tensors.shapes, frugal_candidates=6),
    Pass(tensors.layouts_and_dtypes, frugal_candidates=6),
    Pass(arguments.arguments, frugal_candidates=6),
    Pass(tensors.values, frugal_candidates=2),
)


def candidate(case: TorchCase, edit: Edit | None = None) -> Candidate:
    check_case(case)
    subject = Subject.of(case)
    return Candidate(case, subject, subject.key(), edit)


def edited(base: Candidate, edit: Edit) -> Candidate | None:
    """An edit of a torch case gives another, or None."""
    try:
        case = edit.apply(base.subject, *edit.args)
        return None if case is None else candidate(pruned(case), edit)
    except FusionError:
        return None
