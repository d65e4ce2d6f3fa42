"""Valid neighbours of any case, so that a real model's fusion, or an old bug's, seeds a search around it."""

from dataclasses import replace
from random import Random

from corpus.case import Case
from corpus.recipes import RecipeError
from fuser import FusionError
from fuser.ir import DTYPES, DataType, Output, Program, TensorType, verify
from fuzz.languages.fusion.features.inputs import resolved, types_in_calls
from fuzz.languages.fusion.features.optional import of_output
from fuzz.languages.fusion.grammar.builder import Builder, elements, shape_of
from fuzz.languages.fusion.grammar.inputs import draw_dtype
from fuzz.languages.fusion.grammar.limits import Limits
from fuzz.languages.fusion.grammar.outputs import draw_outputs, writable_inputs
from fuzz.languages.fusion.grammar.productions import draw_menu, grow
from fuzz.languages.fusion.grammar.schedules import draw_options
from fuzz.languages.fusion.grammar.style import Change, Trait, draw_dice, draw_style
from fuzz.languages.fusion.mutation.edits import EDITS
from fuzz.languages.fusion.mutation.rebuilding import Rebuilder
from fuzz.languages.fusion.mutation.sizes import Sizes
from fuzz.steering import Steering

__all__ = ["mutate"]

# How often a mutant gets each kind of change, besides one to three edits of single ops.
_RESIZE, _RETYPE, _GROW, _NEW_OUTPUTS, _NEW_OPTIONS = 0.5, 0.25, 0.5, 0.3, 0.5


def mutate(rng: Random, case: Case, limits: Limits, steering: Steering | None = None) -> Case | None:
    """A valid case within `limits` that is much like `case`; None if `case` is invalid or nothing of it fits.

    The program is built again op by op, through the checks that the grammar's ops pass. Where an op no longer
    fits, an input stands in for its result.
    """
    try:
        verify(case.program)
        calls = types_in_calls(case)
    except (FusionError, RecipeError):
        return None
    if not calls:
        return None
    steering = steering or Steering()
    dice, style = draw_dice(rng), draw_style(rng, limits, steering)
    style = replace(style, traits=style.traits - {Trait.LONG, Trait.HUGE, Trait.EMPTY})
    largest = max(
        (elements(shape_of([found])) for types in calls for found in types.values() if isinstance(found, TensorType)),
        default=1,
    )
    resizes = largest > limits.max_elements or dice.chance(_RESIZE)
    if resizes:
        calls = [dice.choice(calls)] * (len(style.changes) + 1)
    else:
        style = replace(style, changes=(Change.VALUES,) * (len(calls) - 1))
    builder = Builder(limits, style, steering, dice)
    growth = 64 if resizes else 4  # each of several axes may double
    builder.max_elements = min(limits.max_elements, max(growth * largest, builder.max_elements))
    recipes = [resolved(call) for call in (case.calls[:1] * len(calls) if resizes else case.calls)]
    rebuilder = Rebuilder(
        builder, case.program, calls, recipes, Sizes(builder, largest) if resizes else None, _dtypes(builder)
    )

    room = max(limits.max_ops * 3 // 4, 1)  # the rest is for edits
    start = dice.randint(0, max(len(case.program.nodes) - room, 0))
    nodes = case.program.nodes[start : start + room]
    sites = dice.sample(nodes, min(len(nodes), dice.randint(1, 3)))
    for node in nodes:
        results = builder.attempt(dice.choice(EDITS), rebuilder, node) if node in sites else None
        rebuilder.bind(node, results or builder.attempt(lambda _, node: rebuilder.rebuild(node), node) or ())
    if not any(term.op != "input" for term in builder.tensors()):
        return None

    menu = draw_menu(builder)
    if dice.chance(_GROW) and len(builder.nodes) < limits.max_ops:
        grow(builder, menu)
    while len(builder.nodes) < limits.min_ops:
        if not grow(builder, menu):
            return None
    options = draw_options(dice, steering) if dice.chance(_NEW_OPTIONS) else case.options
    outputs = draw_outputs(builder) if dice.chance(_NEW_OUTPUTS) else _outputs(builder, rebuilder, case.program)
    return builder.case(outputs, options if limits.options else None)


def _dtypes(builder: Builder) -> dict[DataType, DataType]:
    """What each of the original's dtypes becomes: itself, unless it is ruled out or drawn for a change."""
    retypes, allowed, found = builder.dice.chance(_RETYPE), builder.limits.dtypes, {}
    for dtype in DTYPES:
        kin = [other for other in DTYPES if other in allowed and other.kind is dtype.kind]
        kept = dtype in allowed and not (retypes and builder.dice.chance(0.5))
        found[dtype] = dtype if kept else draw_dtype(builder, kin or DTYPES)
    return found


def _outputs(builder: Builder, rebuilder: Rebuilder, program: Program) -> list[Output]:
    """The original's outputs, as far as they still exist, and every result that would otherwise be dead."""
    outputs, writable = [], writable_inputs(builder)
    for output in program.outputs:
        term = rebuilder.terms.get(output.value)
        if term is None or term.on_host:
            continue
        target = rebuilder.terms.get(output.alias) if output.alias else None
        if not of_output(output).issubset(builder.limits.features):
            outputs.append(Output(term.value))
        elif target is not None and target in writable and target.shape == term.shape:
            writable.remove(target)
            outputs.append(Output(term.value, alias=target.value))
        else:
            outputs.append(Output(term.value, output.stride_order))
    live = builder.used() | {output.value for output in outputs}
    return outputs + [Output(term.value) for term in builder.tensors() if term.op != "input" and term.value not in live]
