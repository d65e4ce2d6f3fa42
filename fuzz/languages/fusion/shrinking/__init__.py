"""Smaller fusions for the minimizer to try."""

from corpus.case import Case
from corpus.recipes import RecipeError, check_call
from fuser import FusionError
from fuser.ir import verify
from fuzz.languages.edits import Candidate, Edit
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.indices import with_indices_in_range
from fuzz.languages.fusion.shrinking.order import simplicity
from fuzz.languages.fusion.shrinking.subject import Subject


def candidate(case: Case) -> Candidate:
    verify(case.program)
    if not case.calls:
        raise FusionError("calls: expected at least one, got none")
    for call in case.calls:
        check_call(call)
        if len(call) != len(case.program.inputs):
            raise FusionError(f"inputs: expected {len(case.program.inputs)} recipes in each call, got {len(call)}")
    subject = Subject.of(Draft.of(case))
    return Candidate(case, subject, simplicity(subject))


def edited(base: Candidate, edit: Edit) -> Candidate | None:
    """An edit of a fusion gives a Draft, or None."""
    draft = edit.apply(base.subject, *edit.args)
    if draft is None or draft == base.subject.draft:
        return None
    try:
        subject = with_indices_in_range(Subject.of(draft))
    except (FusionError, RecipeError):
        return None
    return None if subject is None else Candidate(subject.draft.case(), subject, simplicity(subject), edit)
