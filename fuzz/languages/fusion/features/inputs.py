"""The input triggers: declarations, extents, layouts, values, and how each call differs from the last."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import isfinite, isqrt, prod

from corpus.case import Call, Case, SameAs, ScalarRecipe, TensorRecipe
from corpus.layouts import overlaps
from corpus.recipes import check_call, storage_size
from fuser import FusionError
from fuser.ir import OPS, Axis, Family, Input, Kind, Program, ScalarInput, TensorInput, TensorType, Type
from fuser.ir.arguments import scalar_type
from fuser.ir.verify import Types, verify

LONG_ROW = 32768
PAST_INT32 = 2**31
_WIDTHS = {"vector": (4, 8), "warp": (32,), "block": (128, 256, 512, 1024)}
_SIDES = {-1: "below", 0: "at", 1: "above"}

TRIGGERS = (
    *(
        f"input:{name}"
        for name in (
            "static", "symbolic", "symbolic-extent-1", "extent-0", "extent-1", "extent-prime", "vectorizable",
            "permuted", "gapped", "expanded", "overlapping", "offset", "misaligned-offset", "misaligned-slice",
            "passed-twice", "cpu-tensor", "scalar", "whole-values", "real-values", "all-negative", "special-values",
            "call-other-shapes", "call-other-strides", "call-other-alignment", "call-other-values", "long-reduction",
            "past-2^31",
        )
    ),
    *(f"input:extent-{side}-{width}" for width in _WIDTHS for side in _SIDES.values()),
)  # fmt: skip


def resolved(call: Call) -> list[TensorRecipe | ScalarRecipe]:
    """Each input's recipe, with `SameAs` followed."""
    recipes: list[TensorRecipe | ScalarRecipe] = []
    for recipe in call:
        recipes.append(recipes[recipe.position] if isinstance(recipe, SameAs) else recipe)
    return recipes


def recipe_type(spec: Input, recipe: TensorRecipe | ScalarRecipe) -> Type:
    """The type that an input has in a call, without building it."""
    if isinstance(spec, ScalarInput) and isinstance(recipe, ScalarRecipe):
        return scalar_type(spec.dtype, recipe.value)
    if isinstance(spec, ScalarInput) or isinstance(recipe, ScalarRecipe) or len(recipe.shape) != len(spec.shape):
        raise FusionError(f"expected a recipe that suits {spec}, got {recipe}")
    flags = (size == 1 or spec.axis_contiguity(dim) is None for dim, size in enumerate(spec.shape))
    return TensorType(spec.dtype, tuple(map(Axis, recipe.shape, flags)))


def types_in_calls(case: Case) -> list[Types]:
    """Raises FusionError or RecipeError unless each call suits the program."""
    inputs = case.program.inputs
    for call in case.calls:
        check_call(call)
        if len(call) != len(inputs):
            raise FusionError(f"inputs: expected {len(inputs)} recipes in each call, got {len(call)}")
    return [verify(case.program, list(map(recipe_type, inputs, resolved(call)))) for call in case.calls]


def input_features(case: Case, calls: Sequence[Types]) -> Iterator[str]:
    for call, types in zip(case.calls, calls, strict=True):
        if any(isinstance(recipe, SameAs) for recipe in call):
            yield "input:passed-twice"
        for spec, recipe in zip(case.program.inputs, resolved(call), strict=True):
            if isinstance(spec, TensorInput) and isinstance(recipe, TensorRecipe):
                yield from tensor_triggers(spec, recipe)
            else:
                yield "input:scalar"
        yield from _of_ops(case.program, types)
    for earlier, later in pairwise(map(resolved, case.calls)):
        yield from _of_change(earlier, later)


def tensor_triggers(spec: TensorInput, recipe: TensorRecipe) -> list[str]:
    shape, values, filled = recipe.shape, recipe.values, 0 not in recipe.shape
    steps = [(stride, size) for stride, size in zip(recipe.strides, shape, strict=True) if size > 1 and filled]
    strides = [stride for stride, _ in steps if stride]
    whole = values.kind in ("integers", "arange")
    found: dict[str, object] = {
        "static": shape and -1 not in spec.shape,
        "symbolic": -1 in spec.shape,
        "symbolic-extent-1": (-1, 1) in zip(spec.shape, shape, strict=True),
        "extent-0": not filled,
        "extent-1": 1 in shape,
        "extent-prime": any(10 < size < 2**20 and all(size % by for by in range(2, isqrt(size) + 1)) for size in shape),
        "vectorizable": any(stride == 1 and size % 4 == 0 for stride, size in steps),
        "permuted": strides != sorted(strides, reverse=True),
        "gapped": storage_size(recipe) - recipe.offset > prod(size for stride, size in steps if stride),
        "expanded": len(strides) < len(steps),
        "overlapping": filled and len(strides) == len(steps) and overlaps(recipe),
        "offset": recipe.offset,
        "past-2^31": filled and storage_size(recipe) > PAST_INT32,
        "cpu-tensor": spec.is_cpu,
        "whole-values": whole and recipe.dtype.kind is Kind.FLOAT,
        "real-values": values.kind in ("uniform", "normal"),
        "all-negative": (whole or values.kind == "uniform") and values.high < 0,
        "special-values": values.special or not isfinite(values.low),
    }
    found["misaligned-offset"] = found["vectorizable"] and _misalignment(recipe)
    for name, widths in _WIDTHS.items():
        for step, side in _SIDES.items():
            found[f"extent-{side}-{name}"] = any(width + step in shape for width in widths)
    return [f"input:{name}" for name, present in found.items() if present]


def _misalignment(recipe: TensorRecipe) -> int:
    return recipe.offset * recipe.dtype.itemsize % 16


def _of_ops(program: Program, types: Types) -> Iterator[str]:
    for node in program.nodes:
        operand, result = types[(node.operands or node.results)[0]], types[node.results[0]]
        if not isinstance(operand, TensorType) or not isinstance(result, TensorType) or 0 in result.shape:
            continue
        if OPS[node.op].family is Family.REDUCTION and prod(operand.shape) >= LONG_ROW * prod(result.shape):
            yield "input:long-reduction"
        if node.op == "slice" and result.rank and result.shape[-1] % 4 == 0 and isinstance(node.args[1], tuple):
            start = node.args[1][-1]
            if isinstance(start, int) and start * result.dtype.itemsize % 16:
                yield "input:misaligned-slice"


def _of_change(earlier: Sequence[object], later: Sequence[object]) -> Iterator[str]:
    pairs = [
        (old, new)
        for old, new in zip(earlier, later, strict=True)
        if isinstance(old, TensorRecipe) and isinstance(new, TensorRecipe)
    ]
    # Each counts only where nothing coarser changed too, since that would hide a cache key that leaves it out.
    if any(old.shape != new.shape for old, new in pairs):
        yield "input:call-other-shapes"
    elif any(old.strides != new.strides for old, new in pairs):
        yield "input:call-other-strides"
    elif any(_misalignment(old) != _misalignment(new) for old, new in pairs):
        yield "input:call-other-alignment"
    elif earlier != later:
        yield "input:call-other-values"
