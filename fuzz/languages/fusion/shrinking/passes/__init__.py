"""The passes, in the order that they run: big cuts first."""

from fuzz.languages.edits import Pass
from fuzz.languages.fusion.shrinking.passes import details, graph, shapes, swaps

PASSES = (
    Pass(graph.drop_calls),
    Pass(graph.drop_unused),
    Pass(shapes.shrink_large),
    Pass(graph.drop_outputs),
    Pass(graph.cut_ops),
    Pass(graph.bypass_ops),
    Pass(shapes.make_literal, frugal_candidates=1),
    Pass(shapes.drop_cat_operands, frugal_candidates=2),
    Pass(shapes.shrink_extents),
    Pass(shapes.lower_ranks, frugal_candidates=1),
    Pass(graph.cut_to_constants, frugal_candidates=0),
    Pass(details.simplify_dtypes, frugal_candidates=1),
    Pass(details.simplify_layouts, frugal_candidates=1),
    Pass(details.drop_options, frugal_candidates=1),
    Pass(swaps.swap_arithmetic, frugal_candidates=1, causeless_only=True),
    Pass(details.simplify_arguments, frugal_candidates=0),
    Pass(details.simplify_values, frugal_candidates=0),
    Pass(shapes.trim_extents, frugal_candidates=0),
)
