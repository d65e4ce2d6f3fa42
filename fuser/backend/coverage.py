"""How much of a model the fuser runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch.fx import Node

from fuser.backend.partition import Group
from fuser.backend.prepare import is_bookkeeping
from fuser.backend.views import VIEWS


@dataclass
class Coverage:
    """Counts nodes of the decomposed ATen graphs, by op. Each node counts once, under one of the three."""

    graphs: int = 0
    regions: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    views: Counter[str] = field(default_factory=Counter)  # outside every region; they launch nothing
    left: Counter[str] = field(default_factory=Counter)  # run by torch

    def __str__(self) -> str:
        left = ", ".join(f"{times} {op}" for op, times in self.left.most_common())
        return (
            f"graphs: {self.graphs}, regions: {self.regions}, nodes fused: {self.fused.total()}, "
            f"views outside regions: {self.views.total()}, left to torch: {self.left.total()}{left and f' ({left})'}"
        )

    def add(self, other: "Coverage") -> None:
        for each in fields(self):
            setattr(self, each.name, getattr(self, each.name) + getattr(other, each.name))


def count_graph(coverage: Coverage, steps: Sequence[Node | Group]) -> None:
    groups = [step for step in steps if isinstance(step, Group) and step.results]
    fused = {node for group in groups for node in group.nodes}
    coverage.graphs += 1
    coverage.regions += len(groups)
    coverage.fused.update(str(node.target) for node in fused)
    for node in steps:
        if isinstance(node, Node) and node.op == "call_function" and node not in fused and not is_bookkeeping(node):
            is_view = node.target in VIEWS or (isinstance(node.target, torch._ops.OpOverload) and node.target.is_view)
            (coverage.views if is_view else coverage.left)[str(node.target)] += 1
