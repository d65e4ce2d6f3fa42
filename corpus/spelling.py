"""A program as nvFuser's own bindings want it spelled. They are stricter than the fuser's; the meaning stays."""

from collections.abc import Mapping
from dataclasses import replace

from corpus.layouts import unused_values, with_layout_ops
from fuser import FusionError
from fuser.ir import OPS, Arg, Const, DataType, Family, Node, Program, Takes, Type, Value, verify
from fuser.ir.dtypes import convert
from fuser.ir.nodes import named_args

NVFUSER_MODULES = ("nvfuser_direct", "nvfuser")


def spelled_for(module: str, program: Program) -> Program:
    """`program` for the module of that name, to be defined or printed: the result need not verify."""
    if module not in NVFUSER_MODULES:
        return program
    try:
        types = verify(program)
        program = replace(program, nodes=tuple(_spelled(node, types) for node in program.nodes))
        program = _with_counts_as_int(_with_casts_before_writes(program, types))
    except FusionError:
        pass  # an invalid program goes as it is
    return with_layout_ops(program) if module == "nvfuser_direct" else program


def _with_casts_before_writes(program: Program, types: Mapping[Value, Type]) -> Program:
    """nvFuser writes a value into its `alias_input` as it is, and overruns a buffer of a narrower dtype."""
    fresh = unused_values(program)
    nodes, outputs = list(program.nodes), []
    for output in program.outputs:
        value = output.value
        if output.alias is not None and (dtype := types[output.alias].dtype) is not types[value].dtype:
            value = next(fresh)
            nodes.append(Node("cast", (output.value, dtype), (value,)))
        outputs.append(replace(output, value=value))
    return replace(program, nodes=tuple(nodes), outputs=tuple(outputs))


def _with_counts_as_int(program: Program) -> Program:
    """The count of nvFuser's `welford` has the width of the kernel's indices."""
    fresh = unused_values(program)
    used = {output.value for output in program.outputs}.union(*(node.operands for node in program.nodes))
    nodes = []
    for node in program.nodes:
        if node.op == "welford" and node.results[2] in used:
            count = next(fresh)
            nodes.append(replace(node, results=(*node.results[:2], count)))
            nodes.append(Node("cast", (count, DataType.Int), node.results[2:]))
        else:
            nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _rounded(arg: Arg) -> Arg:
    """nvFuser keeps all the digits of a constant, whatever its dtype."""
    if isinstance(arg, Const) and arg.dtype.is_narrow:
        return replace(arg, value=convert(arg.value, arg.dtype))
    return arg


def _spelled(node: Node, types: Mapping[Value, Type]) -> Node:
    op, args = OPS[node.op], {name: _rounded(arg) for name, arg in named_args(node).items()}
    for param in op.params:
        if param.takes is Takes.EXTENT and isinstance(number := args[param.name], int):
            args[param.name] = Const.of(number)  # a lone extent must be a scalar
    if op.family is Family.REDUCTION and not args.get("dims", True):
        operand = types[node.operands[0]]
        # The overload without `dims` has no `keepdim`, exists only where there is a `dtype`, and needs an axis.
        if args.get("keepdim") or "dtype" not in args or not operand.rank:
            args["dims"] = tuple(range(max(operand.rank, 1)))
    return replace(node, args=tuple(args.values()))
