"""Keeps the indices of gathers inside their axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from corpus.case import TensorRecipe, Values
from fuser.ir import OPS, Family, Kind, Value
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.sampling import constant, sample_values
from fuzz.languages.fusion.shrinking.subject import Subject, Types

# Ops whose result holds only elements of their tensor operand.
_MOVES = (Family.IDENTITY, Family.BROADCAST, Family.RESHAPE, Family.PERMUTE, Family.SLICE)


def with_indices_in_range(subject: Subject) -> Subject | None:
    """`subject`, with the recipes that feed a stray index narrowed or else zeroed. None if neither helps."""
    draft = subject.draft
    for call, types in enumerate(subject.types):
        if not (limits := index_limits(draft, {name: found.shape for name, found in types.items()})):
            continue
        for zero in (False, True):
            if not (stray := _strays(draft, call, types, limits)):
                break
            draft = _narrowed(draft, call, upstream_limits(draft, stray), zero)
        else:
            if _strays(draft, call, types, limits):
                return None
    return subject if draft is subject.draft else replace(subject, draft=draft)


def index_limits(draft: Draft, shapes: Mapping[Value, Sequence[int]]) -> dict[Value, int]:
    """For each index tensor that has elements, the size of the shortest axis that it indexes."""
    limits: dict[Value, int] = {}
    for node in draft.program.nodes:
        if indexed := OPS[node.op].indexed(node.args):
            table, index, dim = indexed
            if 0 not in shapes[index]:
                limits[index] = min(shapes[table][dim], limits.get(index, shapes[table][dim]))
    return limits


def upstream_limits(draft: Draft, limits: Mapping[Value, int]) -> dict[Value, int]:
    """`limits`, handed on to every value that an index is computed from."""
    found = dict(limits)
    for node in reversed(draft.program.nodes):
        sizes = [found[result] for result in node.results if result in found]
        if sizes and OPS[node.op].family is not Family.SIZE:
            for operand in node.operands:
                found[operand] = min(*sizes, found.get(operand, sizes[0]))
    return found


def _strays(draft: Draft, call: int, types: Types, limits: Mapping[Value, int]) -> dict[Value, int]:
    """The indices not known to be in range: by their recipe if they are only moved, else by the reference."""
    origins: dict[Value, Value] = {}
    for node in draft.program.nodes:
        if OPS[node.op].family in _MOVES and node.operands:
            origins[node.results[0]] = origins.get(node.operands[0], node.operands[0])
    inputs = {spec.value: draft.calls[call][spec.value] for spec in draft.program.inputs}
    unsure = {}
    for index, size in limits.items():
        recipe = inputs.get(origins.get(index, index))
        if not (isinstance(recipe, TensorRecipe) and _within(recipe.values, size)):
            unsure[index] = size
    samples = sample_values(draft, call, types, unsure) if unsure else {}
    return {
        index: size
        for index, size in unsure.items()
        if index not in samples or samples[index].low < 0 or samples[index].high >= size
    }


def _within(values: Values, size: int) -> bool:
    highest = values.low if values.kind == "constant" else values.high
    return values.kind != "normal" and not values.special and values.low >= 0 and highest < size


def _narrowed(draft: Draft, call: int, limits: Mapping[Value, int], zero: bool) -> Draft:
    def narrow(number: int, name: Value, recipe: TensorRecipe) -> TensorRecipe:
        if number != call or name not in limits:
            return recipe
        if zero:
            return replace(recipe, values=constant(0))
        values, last = recipe.values, max(limits[name] - 1, 0)
        if recipe.dtype.kind is not Kind.INT or _within(values, limits[name]):
            return recipe
        if values.kind == "normal":
            values = replace(values, kind="integers", low=0, high=last)
        low, high = (min(max(math.floor(bound), 0), last) for bound in (values.low, values.high))
        if values.kind == "constant":
            return replace(recipe, values=constant(low))
        # Both bounds may have been past the end; the indices should still differ.
        return replace(recipe, values=replace(values, low=0 if low == high else low, high=high, special=0.0))

    return draft.with_tensors(narrow)
