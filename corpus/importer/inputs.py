"""Turns the arguments that a script passes into recipes, and makes those that it lacks from the declarations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from corpus.case import Call, Recipe, SameAs, ScalarRecipe, TensorRecipe, Values
from corpus.importer.definitions import Definition, Execution
from corpus.importer.indices import Range, index_ranges
from corpus.importer.limits import MAX_RANK, MAX_TENSOR_BYTES, LimitError
from corpus.importer.sizes import Size, open_sizes
from corpus.importer.tensors import NORMAL, Sketch, Storage
from corpus.importer.values import Unknown, UnreadableError
from corpus.layouts import call_types, dense_strides
from corpus.recipes import check_call, storage_size
from fuser import FusionError, UnsupportedError
from fuser.ir import Input, Kind, Program, ScalarInput, Type, Value
from fuser.ir.dtypes import FROM_TORCH

_MADE_VALUES = {
    Kind.BOOL: Values(kind="integers", low=0, high=1),
    Kind.INT: Values(kind="integers", low=1, high=9),
    Kind.FLOAT: NORMAL,
    Kind.COMPLEX: NORMAL,
}


class UnsuitableError(Exception):
    """The program does not verify with `call`. If inputs were `made`, they may be to blame and not the script."""

    def __init__(self, cause: FusionError, call: Call, made: bool) -> None:
        super().__init__(str(cause))
        self.call, self.made = call, made


class CallMaker:
    """Makes the calls of one definition. `notes` lists what it repaired."""

    def __init__(self, definition: Definition, program: Program) -> None:
        self._definition = definition
        self._program = program
        self._seeds: dict[object, int] = {}
        self.notes: dict[str, None] = {}

    def call(self, execution: Execution) -> Call:
        """Raises UnsuitableError, UnreadableError, UnsupportedError, RecipeError or LimitError."""
        specs = self._program.inputs
        given = list(execution.arguments) if isinstance(execution.arguments, list) else []
        for argument in (execution.arguments, *given):
            if isinstance(argument, Unknown) and argument.firm:
                raise UnreadableError(argument)
        arguments = given + [None] * (len(specs) - len(given))
        recipes = self._recipes(arguments, execution)
        missing = [position for position, recipe in enumerate(recipes[: len(specs)]) if recipe is None]
        sizes = self._open_sizes(recipes) if missing else {}
        for position in missing:
            recipes[position] = self._declared(specs[position], sizes)
        call = tuple(ScalarRecipe(0) if recipe is None else recipe for recipe in recipes)
        _check_bytes("inputs", [storage_size(r) * r.dtype.itemsize for r in call if isinstance(r, TensorRecipe)])
        check_call(call)
        try:
            types = call_types(self._program, call)
        except FusionError as error:
            raise UnsuitableError(error, call, bool(missing)) from None
        _check_bytes("outputs", [_bytes(types[output.value]) for output in self._program.outputs])
        self._note_missing(missing, arguments, execution)
        repairable = {at for at, item in enumerate(arguments) if not (isinstance(item, Sketch) and item.storage.seeded)}
        return self._with_indices_in_range(call, types, repairable, set(missing))

    def _recipes(self, arguments: Sequence[Any], execution: Execution) -> list[Recipe | None]:
        recipes: list[Recipe | None] = []
        first_use: dict[object, int] = {}
        for position, argument in enumerate(arguments):
            spec = self._program.inputs[position] if position < len(self._program.inputs) else None
            if not isinstance(argument, int | float | complex | Sketch) and spec is not None:
                example = self._definition.examples.get(spec.value)
                if example is not None and isinstance(argument, Unknown):
                    self.notes[f"input {position} is the tensor that from_pytorch was shown ({argument})"] = None
                argument = example
            if not isinstance(argument, Sketch):
                recipes.append(ScalarRecipe(argument) if isinstance(argument, int | float | complex) else None)
            elif (earlier := first_use.setdefault(argument, position)) != position:
                recipes.append(SameAs(earlier))
            else:
                storage = execution.storages.get(argument.storage, argument.storage)
                if (sharer := first_use.setdefault(argument.storage, position)) != position:
                    self.notes[f"input {position} is a view of input {sharer}'s memory, and gets a copy of it"] = None
                recipes.append(self._recipe(position, argument, storage))
        return recipes

    def _recipe(self, position: int, sketch: Sketch, storage: Storage) -> TensorRecipe:
        meta, values = sketch.meta, storage.values
        if meta.dtype not in FROM_TORCH:
            raise UnsupportedError(f"input {position}: the fuser does not support {meta.dtype}")
        if meta.dim() > MAX_RANK:
            raise LimitError(f"input {position} has more axes than the limit of {MAX_RANK}")
        if storage.caveat:
            self.notes[f"input {position}: {storage.caveat}"] = None
        return TensorRecipe(
            dtype=FROM_TORCH[meta.dtype],
            shape=tuple(meta.shape),
            strides=meta.stride(),
            offset=int(meta.storage_offset()),
            values=values if storage.seeded else self._seeded(values, sketch.storage),
        )

    def _seeded(self, values: Values, source: object) -> Values:
        """Seeds count from 0 in each fusion, so that its entry does not depend on the text around it."""
        if values.kind == "constant":
            return values
        return replace(values, seed=self._seeds.setdefault(source, len(self._seeds)))

    def _open_sizes(self, recipes: Sequence[Recipe | None]) -> dict[Size, int]:
        definition = self._definition
        given = {
            spec.value: recipe.shape
            for spec, recipe in zip(self._program.inputs, recipes, strict=False)
            if isinstance(recipe, TensorRecipe)
        }
        return open_sizes(definition.recorder.program(), definition.recorder.types, definition.known_shapes | given)

    def _declared(self, spec: Input, sizes: Mapping[Size, int]) -> Recipe:
        kind = spec.dtype.kind
        if isinstance(spec, ScalarInput):
            return ScalarRecipe({Kind.BOOL: True, Kind.INT: sizes.get(spec.value, 2)}.get(kind, 1.5))
        shape = tuple(sizes[spec.value, dim] if size == -1 else size for dim, size in enumerate(spec.shape))
        expanded = [dim for dim in range(len(shape)) if spec.axis_contiguity(dim) is None]
        strides = dense_strides(shape, spec.stride_order, expanded)
        values = self._seeded(_MADE_VALUES[kind], spec.value)
        return TensorRecipe(dtype=spec.dtype, shape=shape, strides=strides, values=values)

    def _note_missing(self, missing: Sequence[int], arguments: Sequence[Any], execution: Execution) -> None:
        causes: dict[str, list[str]] = {}
        for position in missing:
            unknown = execution.arguments if isinstance(execution.arguments, Unknown) else arguments[position]
            if unknown is not None and not isinstance(unknown, Unknown):
                unknown = Unknown(execution.line, "expected a tensor or a number")
            cause = str(unknown or "the report gives none")
            causes.setdefault(cause, []).append(str(position))
        for cause, positions in causes.items():
            listed = f"input{'s' * (len(positions) > 1)} {', '.join(positions)}"
            which = "missing inputs" if len(positions) == len(self._program.inputs) else listed
            self.notes[f"{which} made from the declarations ({cause})"] = None

    def _with_indices_in_range(
        self, call: Call, types: Mapping[Value, Type], repairable: set[int], made: set[int]
    ) -> Call:
        ranges = index_ranges(self._program, types)
        wanted: dict[int, Range] = {}
        for position, (spec, recipe) in enumerate(zip(self._program.inputs, call, strict=True)):
            if spec.value in ranges and position in repairable:
                owner = recipe.position if isinstance(recipe, SameAs) else position
                wanted[owner] = ranges[spec.value].meet(wanted.get(owner, ranges[spec.value]))
        repaired = list(call)
        for position, (low, high, op, traced) in wanted.items():
            recipe = call[position]
            if not isinstance(recipe, TensorRecipe) or recipe.dtype.kind is Kind.BOOL:
                continue
            values = recipe.values
            if recipe.dtype.kind is Kind.INT:
                low, high = max(low, int(recipe.dtype.lowest)), min(high, int(recipe.dtype.highest))
            if not traced or high < low:
                self.notes[
                    f"input {position} feeds the indices of {op} through arithmetic: they may be out of range"
                ] = None
            elif (
                position in made
                or values.kind == "normal"
                or values.special
                or not low <= values.low <= values.high <= high
            ):
                repaired[position] = replace(
                    recipe, values=Values(kind="integers", low=low, high=high, seed=values.seed)
                )
                if position not in made:
                    was = "normal values" if values.kind == "normal" else f"{values.low} to {values.high}"
                    self.notes[
                        f"input {position}: out-of-range indices regenerated from {low} to {high} for {op} "
                        f"(the report draws {was})"
                    ] = None
        return tuple(repaired)


def _bytes(found: Type) -> int:
    return found.dtype.itemsize * prod(axis.size or 0 for axis in found.axes if not axis.broadcast)


def _check_bytes(what: str, sizes: Sequence[int]) -> None:
    if sum(sizes) > MAX_TENSOR_BYTES:
        raise LimitError(
            f"the {what} take {sum(sizes) >> 30:,} GiB, more than the limit of {MAX_TENSOR_BYTES >> 30} GiB"
        )
