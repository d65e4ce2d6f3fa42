"""Builds the Python function that runs a graph: torch's nodes, and a call of the fuser for each region."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fuser.backend.mistraced import in_memory, watched
from fuser.backend.partition import Group
from fuser.backend.passes import is_gradient, user_results
from fuser.backend.straight import Boxed, note_traced
from fuser.backend.translate import translate
from fuser.backend.values import example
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


def assemble(
    module: GraphModule, steps: Sequence[Node | Group], kind: str, options: Options | None, on_region: OnRegion | None
) -> Boxed:
    """The result takes a list and empties it, so that each saved activation is freed after its last use."""
    graph = Graph()
    is_guarded = kind in ("forward", "inference")  # whether Dynamo's guards vouch for its arguments
    arguments = graph.placeholder("arguments")
    values: dict[Node, Node] = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        values[node] = graph.call_function(operator.getitem, (arguments, position))
        if is_gradient(node):
            values[node] = graph.call_function(in_memory, (values[node],))
        note_traced(values[node], node, vouched=is_guarded)
        if not is_guarded:
            values[node].meta["val"] = example(node)
    graph.call_method("clear", (arguments,))
    definitions: dict[Program, FusionDefinition] = {}  # the layers of a model share theirs, and so their plans
    regions: dict[Node, list[Node]] = {}  # with the inputs that each writes
    for step in steps:
        if isinstance(step, Node):
            if step.op != "placeholder":
                values[step] = graph.node_copy(step, values.__getitem__)
                note_traced(values[step], step, vouched=False)
        elif step.results:
            device = example(step.results[0]).device
            program = translate(step.inputs, step.nodes, step.outputs, device)
            if program not in definitions:
                definitions[program] = FusionDefinition.from_program(program)
            ops = tuple(str(node.target) for node in step.nodes)
            run = _Runner(f"{kind} {len(regions)}", ops, definitions[program], device, options, on_region)
            results = graph.call_function(run, ([values[node] for node in step.inputs],))
            for position, node in enumerate(step.outputs):
                values[node] = graph.call_function(operator.getitem, (results, position))
                note_traced(values[node], node, vouched=True)
            regions[results] = [values[node.all_input_nodes[0]] for node in step.updates]
            values.update(zip(step.updates, regions[results], strict=True))
    seen = [values[node] for node in user_results(module)] if is_guarded else None
    return watched(GraphModule(module, graph), regions, seen)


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

    def as_last_time(self) -> Boxed:
        """A quicker call, for tensors that lie as the last ones did, in the same `circumstances`."""
        launcher = self.definition._defined().last_launcher
        assert launcher is not None

        def region(inputs: list[Any]) -> list[torch.Tensor]:
            results = launcher(inputs, True)
            return self(inputs) if results is None else results

        elsewhere = self.device.type == "cuda" and self.device.index != torch.cuda.current_device()
        return self if elsewhere else region
