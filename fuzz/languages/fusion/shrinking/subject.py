"""A draft that is known to be valid, with what passes want to know about it."""

from dataclasses import dataclass
from functools import cached_property

from corpus.case import SameAs, TensorRecipe
from corpus.layouts import call_types, overlaps
from corpus.recipes import check_call
from fuser import FusionError
from fuser.ir import Input, Node, ScalarInput, TensorInput, TensorType, Type, Value, verify
from fuser.ir.arguments import input_name
from fuser.ir.verify import blame
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.sampling import Sample, sample_values

Types = dict[Value, Type]


@dataclass(frozen=True, eq=False)
class Subject:
    draft: Draft
    declared: Types  # as known at definition
    types: tuple[Types, ...]  # as known in each call

    @staticmethod
    def of(draft: Draft) -> "Subject":
        """Raises FusionError or RecipeError unless the definition and every call are valid, index values aside."""
        declared = verify(draft.program)
        return Subject(draft, declared, tuple(_check_call(draft, number) for number in range(len(draft.calls))))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.draft.program.nodes

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.draft.program.inputs

    @cached_property
    def tensor_inputs(self) -> tuple[TensorInput, ...]:
        return tuple(spec for spec in self.inputs if isinstance(spec, TensorInput))

    @cached_property
    def samples(self) -> tuple[dict[Value, Sample], ...]:
        """For each call, what the reference puts in each tensor that is cheap to compute."""
        return tuple(sample_values(self.draft, number, types) for number, types in enumerate(self.types))

    def is_tensor(self, value: Value) -> bool:
        return isinstance(self.declared[value], TensorType)

    def recipes(self, name: Value) -> list[TensorRecipe]:
        """A tensor input's recipe in each call."""
        return [recipe for call in self.draft.calls if isinstance(recipe := call[name], TensorRecipe)]


def _check_call(draft: Draft, number: int) -> Types:
    program, arguments, call = draft.program, draft.calls[number], draft.call(number)
    check_call(call)
    recipes = [arguments[spec.value] for spec in program.inputs]
    types = call_types(program, call)
    targets, written = {output.alias for output in program.outputs}, set()
    for position, (spec, recipe, given) in enumerate(zip(program.inputs, recipes, call, strict=True)):
        if spec.value in targets and not isinstance(spec, ScalarInput) and isinstance(recipe, TensorRecipe):
            storage = given.position if isinstance(given, SameAs) else position
            with blame(input_name(position, spec)):
                if storage in written or overlaps(recipe):
                    raise FusionError("expected an alias target whose elements are each written once")
            written.add(storage)
    return types
