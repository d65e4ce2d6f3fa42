"""Which ops a program uses, on what, and how it spells their arguments."""

from collections.abc import Collection, Iterator
from functools import cache

from fuser.ir import OPS, DataType, Family, Node, Program, ScalarType, Takes, TensorType
from fuser.ir.nodes import named_args
from fuser.ir.program import values_in
from fuser.ir.verify import Types


@cache
def pair_feature(producer: str, consumer: str) -> str:
    return f"pair:{_side(producer)}>{_side(consumer)}"


def _side(op: str) -> str:
    """Pointwise ops count as one here: which of them feeds a pad matters little to a compiler."""
    return "pointwise" if op in OPS and OPS[op].family is Family.POINTWISE else op


def pair_sides(allowed: Collection[str]) -> tuple[list[str], list[str]]:
    ops = [op for op in OPS.values() if op.name in allowed]
    readers = [op for op in ops if {Takes.OPERAND, Takes.TENSOR, Takes.TENSORS} & {each.takes for each in op.params}]
    producers, consumers = (list(dict.fromkeys(_side(op.name) for op in side)) for side in (ops, readers))
    return ["input", *producers], consumers


def op_features(program: Program, types: Types) -> Iterator[str]:
    producers = {value: node.op for node in program.nodes for value in node.results}
    for found in types.values():
        if isinstance(found, TensorType):
            yield from (f"dtype:{found.dtype.name}", f"rank:{found.rank}")
    for node in program.nodes:
        tensors = [value for value in node.operands if isinstance(types[value], TensorType)]
        yield f"typed:{node.op}:{types[(tensors or node.results)[0]].dtype.name}"
        yield from (pair_feature(producers.get(value, "input"), node.op) for value in tensors)


def form_features(program: Program, types: Types) -> Iterator[str]:
    inputs = {spec.value for spec in program.inputs}
    returned = [output.value for output in program.outputs if output.alias is None]
    forms = {
        "output-stride-order": any(output.stride_order for output in program.outputs),
        "output-twice": len(set(returned)) < len(returned),
        "output-is-input": not inputs.isdisjoint(returned),
        "dead-code": len(program.pruned().nodes) < len(program.nodes),
    }
    yield from (f"form:{name}" for name, present in forms.items() if present)
    for node in program.nodes:
        yield from (f"form:{name}" for name, present in _forms(node, types).items() if present)


def _forms(node: Node, types: Types) -> dict[str, object]:
    op, args = OPS[node.op], named_args(node)
    extents = tuple(args[param.name] for param in op.params if param.takes in (Takes.EXTENT, Takes.EXTENTS))

    def literals(*names: str) -> list[int]:
        listed = (arg if isinstance(arg := args.get(name), tuple) else (arg,) for name in names)
        return [item for items in listed for item in items if isinstance(item, int)]

    forms: dict[str, object] = {
        "negative-dim": min(literals("dim", "dims", "broadcast_dims"), default=0) < 0,
        "inferred-size": -1 in literals("shape", "new_shape"),
        "computed-size": next(values_in(extents), None),
        "scalar-op": isinstance(types[node.results[0]], ScalarType) and op.family is not Family.SIZE,
    }
    for name in ("keepdim", "manual_padding", "manual_normalization", "squeeze_expanded"):
        forms[name.replace("_", "-")] = args.get(name)
    if op.family is Family.REDUCTION:
        forms["reduce-all"] = args["dims"] is None
        forms["reduce-dtype"] = args.get("dtype", DataType.Null) is not DataType.Null
    elif op.family is Family.PAD:
        forms["pad-value"] = args["value"] is not None
    elif node.op == "slice":
        operand, ends = types[node.operands[0]], args["end_indices"]
        forms["strided-slice"] = max(literals("strides"), default=1) > 1
        forms["clamped-slice"] = any(
            isinstance(end, int) and end > size >= 0 for end, size in zip(ends, operand.shape, strict=True)
        )
    return forms
