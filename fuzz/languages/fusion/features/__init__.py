"""What a case holds, as strings to count. They are read from the case itself, however it was made.

The text before the colon is the group: `op`, `dtype`, `typed` (an op on a dtype), `pair` (an op that feeds
another), `rank`, `form` (ways to spell an argument), `family` (graph patterns), `input` and `option`.
"""

from contextlib import suppress
from dataclasses import fields

from corpus.case import Case
from corpus.recipes import RecipeError
from fuser import FusionError, Options
from fuser.ir import verify
from fuzz.languages.fusion.features.forms import form_features, op_features
from fuzz.languages.fusion.features.graphs import FAMILIES, family_features
from fuzz.languages.fusion.features.inputs import TRIGGERS, input_features, types_in_calls

__all__ = ["FAMILIES", "TRIGGERS", "features"]


def features(case: Case) -> frozenset[str]:
    """The features of `case`. An invalid one has those that can be read before its fault."""
    program = case.program
    found = {f"op:{node.op}" for node in program.nodes}
    for field in fields(Options) if case.options else ():
        if (value := getattr(case.options, field.name)) is not field.default:
            found.add("option:profile" if field.name == "profile" else f"option:{field.name}={value}")
    with suppress(FusionError, RecipeError):
        declared = verify(program)
        found.update(op_features(program, declared), form_features(program, declared))
        calls = types_in_calls(case)
        found.update(input_features(case, calls))
        for types in calls:
            found.update(family_features(program, types))
    return frozenset(found)
