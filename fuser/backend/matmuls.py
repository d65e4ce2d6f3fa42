"""Pads the operands of large matmuls with zeros, where cuBLAS could otherwise use only its slowest kernels.

Its fast ones need every row to start on a 16-byte boundary, which a vocabulary of 50,257 does not give. The padding
fuses into whatever makes an operand, and the cropping into whatever reads the result.
"""

from functools import cache
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser import tuning
from fuser.backend.values import example, innermost_first, is_plain
from fuser.lower.access import VECTOR_BYTES

aten: Any = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_MULTIPLE = VECTOR_BYTES // 2


def pad_matmuls(graph: Graph) -> None:
    def call(op: Any, *args: Any, **keywords: Any) -> Node:
        node = graph.call_function(op, args, keywords)
        with example(node.all_input_nodes[0]).fake_mode:
            node.meta["val"] = op(*map_arg(args, example), **map_arg(keywords, example))
        return node

    @cache  # both products of a backward pass take one gradient
    def padded(operand: Node, extras: tuple[int, ...]) -> Node:
        if not any(extras):
            return operand
        if operand.target is aten.t.default or (operand.target is aten.permute.default and operand.args[1] == [1, 0]):
            return call(aten.t.default, padded(operand.all_input_nodes[0], extras[::-1]))
        if len(extras) == 2 and _runs_down(operand):  # it keeps its layout
            turned = call(aten.t.default, operand)
            return call(aten.t.default, call(aten.constant_pad_nd.default, turned, [0, extras[0], 0, extras[1]]))
        return call(aten.constant_pad_nd.default, operand, [end for extra in extras[::-1] for end in (0, extra)])

    for node in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        *bias, left, right = operands = [each for each in node.args if isinstance(each, Node)]
        if not _is_worth_padding(node, left, right) or any(
            example(each).shape != example(node).shape[1:] for each in bias
        ):
            continue
        (rows, terms), columns = example(left).shape, example(right).shape[1]
        # Only an axis that is innermost in some matrix sets where rows start.
        more_rows = -rows % _MULTIPLE if _runs_down(left) else 0
        more_terms = -terms % _MULTIPLE if not _runs_down(left) or _runs_down(right) else 0
        more_columns = -columns % _MULTIPLE
        if more_rows or more_terms or more_columns:
            extras = [(more_columns,), (more_rows, more_terms), (more_terms, more_columns)][-len(operands) :]
            with graph.inserting_before(node):
                result = call(node.target, *map(padded, operands, extras), **node.kwargs)
                result = call(aten.slice.Tensor, call(aten.slice.Tensor, result, 0, 0, rows), 1, 0, columns)
                node.replace_all_uses_with(call(aten.clone.default, result, memory_format=torch.contiguous_format))
            graph.erase_node(node)


def _runs_down(matrix: Node) -> bool:
    return innermost_first(example(matrix))[0] == 0


def _is_worth_padding(product: Node, left: Node, right: Node) -> bool:
    """It may cost a pass over each matrix, which only much arithmetic makes up for."""
    tensors = [example(each) for each in (product, left, right)]
    if not all(
        each.dtype in _HALVES and is_plain(each) and all(type(size) is int for size in each.shape) for each in tensors
    ):
        return False
    sides = (*tensors[1].shape, tensors[2].shape[1])
    return min(sides) >= tuning.PADDED_SIDE and prod(sides) >= tuning.PADDED_PRODUCTS
