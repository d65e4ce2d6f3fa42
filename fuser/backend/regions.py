"""Builds the Python function that runs a graph: torch's nodes, and a call of the fuser for each region."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuser.backend.comparisons import compared_values
from fuser.backend.mistraced import IS_RESULT, WRITES, Assembled, expect, in_memory
from fuser.backend.partition import Group
from fuser.backend.passes import is_gradient, user_results
from fuser.backend.prepare import is_draw
from fuser.backend.settings import Settings
from fuser.backend.straight import mark_if_static
from fuser.backend.translate import translate
from fuser.backend.values import Boxed, example
from fuser.frontend.definition import FusionDefinition
from fuser.ir import Program
from fuser.options import Options


@dataclass(frozen=True)
class Region:
    """A part of a model that the fuser runs, at its first call."""

    name: str  # such as "backward 2", unique in its graph
    ops: tuple[str, ...]  # the ATen ops that it stands for
    definition: FusionDefinition
    inputs: list[Any]  # the call's own tensors and numbers; holding on to them keeps their memory
    options: Options | None = None  # that it runs with


OnRegion = Callable[[Region], object]


def definition_of(program: Program, keeps_plan: bool) -> FusionDefinition:
    definition = FusionDefinition.from_program(program)
    definition._defined().keeps_plan = keeps_plan
    return definition


def assemble(
    module: GraphModule, steps: Sequence[Node | Group], kind: str, settings: Settings, on_region: OnRegion | None
) -> Assembled:
    """The result takes a list and empties it, so that each saved activation is freed after its last use."""
    graph = Graph()
    is_outermost = kind in ("forward", "inference")  # Dynamo calls it, and has guarded its arguments
    arguments = graph.placeholder("arguments")
    values: dict[Node, Node] = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        values[node] = graph.call_function(operator.getitem, (arguments, position))
        if is_gradient(node):
            values[node] = graph.call_function(in_memory, (values[node],))
        mark_if_static(values[node], node)
        if not is_outermost:
            expect(values[node], node)
    graph.call_method("clear", (arguments,))
    definitions: dict[Program, FusionDefinition] = {}  # the layers of a model share theirs, and so their plans
    numbers, compared = count(), compared_values(module.graph, steps)
    rounded = replace(settings.options, rounded_products=True)
    for step in steps:
        if isinstance(step, Node):
            if step.op != "placeholder":
                values[step] = graph.node_copy(step, values.__getitem__)
                values[step].meta = {}
                mark_if_static(values[step], step)
                expect(values[step], step)
        elif step.results:
            device = example(step.results[0]).device
            program = translate(step.inputs, step.nodes, step.outputs, device)
            if program not in definitions:
                definitions[program] = definition_of(program, settings.starts_warm)
            ops = tuple(str(node.target) for node in step.nodes)
            options = settings.options if compared.isdisjoint(step.outputs) else rounded
            run = _Runner(f"{kind} {next(numbers)}", ops, definitions[program], device, options, on_region)
            results = graph.call_function(run, ([values[node] for node in step.inputs],))
            for position, node in enumerate(step.outputs):
                values[node] = graph.call_function(operator.getitem, (results, position))
                mark_if_static(values[node], node)
            results.meta[WRITES] = [step.inputs.index(node.all_input_nodes[0]) for node in step.updates]
            values.update((node, values[node.all_input_nodes[0]]) for node in step.updates)
    for node in () if kind == "backward" else user_results(module):
        values[node].meta[IS_RESULT] = True
    draws = tree_leaves([example(node) for node in module.graph.nodes if is_draw(node)])
    gpus = frozenset(each.device.index for each in draws if isinstance(each, torch.Tensor) and each.is_cuda)
    return Assembled(GraphModule(module, graph), is_outermost, gpus)


@dataclass(eq=False)
class _Runner:
    name: str
    ops: tuple[str, ...]
    definition: FusionDefinition
    device: torch.device
    options: Options | None
    on_region: OnRegion | None
    __name__ = "region"  # for the graph's code

    def __call__(self, inputs: list[Any]) -> list[torch.Tensor]:
        if (on_region := self.on_region) is not None:
            on_region(Region(self.name, self.ops, self.definition, list(inputs), self.options))
            self.on_region = None
        return self.definition.execute(inputs, device=self.device, options=self.options)

    def for_the_like_of(self, first: list[Any]) -> Boxed:
        """A quicker call, for tensors that lie as these of a call just made, in the same `circumstances`."""
        launcher = self.definition._defined().launcher_for(first, self.device, self.options)
        if launcher is None:
            return self

        def region(inputs: list[Any]) -> list[torch.Tensor]:
            results = launcher(inputs, True)
            return self(inputs) if results is None else results

        return region
