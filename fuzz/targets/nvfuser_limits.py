"""What nvFuser does not support, although the fuser does.

Only two things belong here: what nvFuser's docstrings or argument checks rule out, and what neither nvFuser nor torch
gives a meaning. An internal assert or a kernel that does not compile is a finding, with the one exception below.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from corpus.case import Call, ScalarRecipe
from fuser.ir import (
    OPS,
    Arg,
    Const,
    DataType,
    Family,
    Kind,
    Node,
    Output,
    Program,
    ScalarType,
    TensorInput,
    TensorType,
    Type,
    Value,
    infer,
    verify,
)
from fuser.ir.aliases import written_views
from fuser.ir.nodes import named_args
from fuser.ir.pointwise_rules import promoted_dtype
from fuser.ir.shape_rules import wrap_dim, wrap_dims
from oracles.reference import evaluate

Types = Mapping[Value, Type]

# Where the fuser has a meaning of its own for operands that promote to a lower kind than this.
_LOWEST_KIND = {
    **dict.fromkeys(("silu", "lerp", "frac"), Kind.FLOAT),
    **dict.fromkeys(("neg", "abs", "relu", "ceil", "floor", "round", "trunc", "clamp", "threshold"), Kind.INT),
    **dict.fromkeys(("sub", "div", "mod", "fmod", "remainder", "pow", "addcmul"), Kind.INT),
}
_LEADING_OPERANDS = {"clamp": 1, "threshold": 1, "lerp": 2}  # the others are bounds and weights
_INTEGERS_ONLY = ("bitwise_left_shift", "bitwise_right_shift", "logical_right_shift", "gcd")
_FUSER_ONLY = ("scatter_add", "scatter_prod", "scatter_max", "scatter_min")

LEAST_CAPABILITY = {DataType.BFloat16: (8, 0), DataType.Float8_e4m3fn: (8, 9), DataType.Float8_e5m2: (8, 9)}

# Limits that nvFuser states only when it meets them, by a part of the message.
STATED = {
    "nvFuser Limitation:": "a stated limitation",
    "Mix of BFloat16 and Float16 in the same graph is not supported": "Half and BFloat16 outputs together",
    "Expected all inputs to be padded when manual_padding is True": "manual_padding over a pad of no width",
    "Closed-form scan of expanded dimension is not yet implemented": "a scan of an expanded axis",
    "Non-exact scatter is not yet supported": "a scatter with a smaller index",
    "Illegal Cast value from": "a cast between those dtypes",
    "Only support Float and Double, current type": "complex numbers of a narrow float",
    "Only support ComplexFloat and ComplexDouble, current type": "a part of a number that is not complex",
    "only complex float and complex double are supported": "that op on numbers that are not complex",
    "only supports constant dimension for now": "sorting along an axis declared -1",
    "K should be broadcast in both": "a product of matrices over an axis that only one expands",
    "TopKOp expects int64_t input for k": "a topk whose k is a size",
    "Matmul with all broadcasting dimension is not supported yet": "a product of matrices that only broadcast",
    "Reason: Fusion contains BFloat16": "BFloat16 on this GPU",
    "Reason: Fusion contains Float8": "8-bit floats on this GPU",  # some builds ask for capability 9.0
}


def refuses(node: Node, types: Types) -> str | None:
    """Why nvFuser does not take `node`, or None. `types` are as declared, or those of one call."""
    op, args = OPS[node.op], named_args(node)

    def dtype(arg: Arg) -> DataType | None:
        return arg.dtype if isinstance(arg, Const) else types[arg].dtype if isinstance(arg, Value) else None

    if node.op in _FUSER_ONLY:
        return f"{node.op}, which only the fuser has"
    if op.family is Family.POINTWISE:
        return _pointwise(node, types)
    if op.family is Family.REDUCTION:
        return _reduction(node, types)
    if op.family in (Family.SCAN, Family.SCATTER, Family.SORT):
        return _along_axis(node, types)
    if node.op in ("sdpfa_fwd", "sdpfa_bwd"):
        return "attention, whose generator's state has another type"
    if node.op == "embedding_fwd" and args["max_norm"] is not None:
        return "an embedding's max_norm, which rewrites the table as in torch"
    if node.op == "embedding_fwd" and not types[node.operands[0]].rank:
        return "an embedding of a 0-d index"
    if node.op == "linear" and types[node.operands[1]].rank < 2:
        return "a linear whose weight has one axis"
    if node.op in ("rand_like", "randn_like") and args["rng_seed"] is not None:
        return f"{node.op} with a seed"
    if node.op in ("expand", "broadcast_in_dim", "squeeze") and _needs_unit_axis_to_broadcast(node, types):
        return "an axis declared -1 used as a broadcast"
    if node.op == "slice" and isinstance(strides := args["strides"], tuple) and set(strides) - {1}:
        return "a strided slice"
    if node.op == "pad" and (value := dtype(args["value"])) and value.kind is not types[node.operands[0]].dtype.kind:
        return "a pad value of another kind than the tensor"
    if node.op == "iota" and isinstance(made := args["dtype"], DataType):
        for arg in (args["start"], args["step"]):
            if (given := dtype(arg)) and given.kind is not made.kind:
                return "an iota's start or step of another kind than its dtype"
    return None


def _pointwise(node: Node, types: Types) -> str | None:
    operands = [types[arg] if isinstance(arg, Value) else _constant(arg) for arg in node.args]
    if node.op in _INTEGERS_ONLY and any(operand.dtype.kind is not Kind.INT for operand in operands):
        return f"{node.op} of bools"
    if node.op == "nextafter" and promoted_dtype(operands) not in (DataType.Float, DataType.Double):
        return "nextafter of anything but Float or Double"
    if node.op == "imag" and operands[0].dtype.kind is not Kind.COMPLEX:
        return "imag of real numbers"
    if node.op == "complex" and {operand.dtype for operand in operands} not in ({DataType.Float}, {DataType.Double}):
        return "complex of anything but two Floats or two Doubles"
    if node.op == "complex" and len({isinstance(operand, TensorType) for operand in operands}) > 1:
        return "complex of a scalar and a tensor"
    kind = promoted_dtype(operands[: _LEADING_OPERANDS.get(node.op)]).kind
    if kind < _LOWEST_KIND.get(node.op, Kind.BOOL):
        return f"{node.op} of {'bools' if kind is Kind.BOOL else 'integers'}"
    return None


def _reduction(node: Node, types: Types) -> str | None:
    operand, result = types[node.operands[0]], infer(node, types)[0]
    if node.op in ("max", "min") and named_args(node)["dtype"] is not DataType.Null:
        return f"{node.op} with a dtype"
    if result.dtype.is_narrow:
        return "a reduction in 16 bits"  # the exception: its users know to cast to Float first
    if node.op in ("var", "var_mean", "welford") and not operand.rank:
        return "the variance of a 0-d tensor"
    if node.op in ("var", "var_mean", "welford") and operand.dtype.kind is Kind.COMPLEX:
        return f"{node.op} of complex numbers"
    return None


def _along_axis(node: Node, types: Types) -> str | None:
    operand, args = types[node.operands[0]], named_args(node)
    if not operand.rank:
        return f"{node.op} of a 0-d tensor"
    if node.op == "scatter" and types[node.operands[1]].rank != operand.rank:
        return "a scatter whose index has another rank"
    if node.op == "scatter" and _source_differs_from_index(node, types):
        return "a scatter whose source has another shape than its index"
    if OPS[node.op].family is Family.SORT and operand.dtype.kind is Kind.FLOAT and operand.dtype.itemsize == 1:
        return f"{node.op} of 8-bit floats"
    if node.op == "topk" and operand.dtype is DataType.Bool:
        return "topk of bools"
    if OPS[node.op].family is Family.SCAN and operand.dtype.is_narrow:
        return "a scan in 16 bits"  # as for reductions
    if args.get("init") is not None:
        return "a scan's init"
    if OPS[node.op].family is Family.SCAN and infer(node, types)[0].dtype is not operand.dtype:
        return "a scan that widens its operand"
    return None


def _source_differs_from_index(scatter: Node, types: Types) -> bool:
    index, *sources = (found.shape for value in scatter.operands[1:] if isinstance(found := types[value], TensorType))
    sizes = (pair for source in sources for pair in zip(index, source, strict=False))
    return any(first != second and -1 not in (first, second) for first, second in sizes)


def _needs_unit_axis_to_broadcast(node: Node, types: Types) -> bool:
    operand, args = types[node.operands[0]], named_args(node)
    plain = {dim for dim, axis in enumerate(operand.axes) if axis.size == 1 and not axis.broadcast}
    if node.op == "squeeze":
        return not plain.isdisjoint(wrap_dims(args["dims"], operand.rank))
    result = infer(node, types)[0]
    lands = args.get("broadcast_dims", range(operand.rank))
    return any(result.shape[lands[dim]] != 1 for dim in plain)


def refuses_program(program: Program, calls: Sequence[Types]) -> str | None:
    """The limits that no single op shows. The grammar keeps within them; the minimizer and reports may not."""
    on_host = {spec.value for spec in program.inputs if isinstance(spec, TensorInput) and spec.is_cpu}
    producers = {}
    for node in program.nodes:
        producers[node.results[0]] = node
        tensors = {value for value in node.operands if isinstance(calls[0][value], TensorType)}
        if tensors and tensors <= on_host:
            on_host.update(node.results)
        padded = node.op == "cat" and named_args(node)["manual_padding"]
        if padded and not all(_pads_tile(node, producers, types) for types in calls):
            return "manual_padding over pads that do not tile the result"
    if any(output.value in on_host for output in program.outputs):
        return "an output of CPU tensors alone"
    return None


def may_copy(program: Program, types: Types) -> bool:
    """Whether it returns a view of a written value. That has the right values in nvFuser, but perhaps new memory."""
    views = written_views(program, lambda value: types[value].dtype).values()
    writes = {(output.value, output.alias) for output in program.outputs}
    return any(view.nodes for view in views if (view.root, view.target) in writes)


def meets_least_integer(program: Program, inputs: Sequence[object]) -> bool:
    """Whether a `gcd` does. That has no absolute value, and torch's own result may be negative."""
    types, args = verify(program), [arg for node in program.nodes if node.op == "gcd" for arg in node.args]
    constants = (arg.value == arg.dtype.lowest for arg in args if isinstance(arg, Const))
    tensors = [arg for arg in args if isinstance(arg, Value) and isinstance(types[arg], TensorType)]
    operands = evaluate(replace(program, outputs=tuple(map(Output, tensors))), inputs) if tensors else []
    return any(constants) or any(each.is_signed() and (each == torch.iinfo(each.dtype).min).any() for each in operands)


def refuses_call(program: Program, call: Call) -> str | None:
    for spec, recipe in zip(program.inputs, call, strict=True):
        if isinstance(recipe, ScalarRecipe) and Const.of(recipe.value).dtype.kind is not spec.dtype.kind:
            return "a number of another kind than its scalar was declared"
    return None


def _pads_tile(cat: Node, producers: Mapping[Value, Node], types: Types) -> bool:
    """Whether the operands are the very pads that a plain `cat` would have made."""
    shape = types[cat.results[0]].shape
    dim, start = wrap_dim(named_args(cat)["dim"], len(shape)), 0
    for operand in cat.operands:
        pad = producers.get(operand)
        if pad is None or pad.op != "pad":
            return False
        _, widths, value = pad.args
        if not isinstance(widths, tuple) or not (value is None or (isinstance(value, Const) and not value.value)):
            return False
        size = types[pad.operands[0]].shape[dim]
        known = [getattr(types[width], "value", None) if isinstance(width, Value) else width for width in widths]
        wanted = [*[0, 0] * (len(shape) - 1 - dim), start, shape[dim] - start - size]
        if known != wanted + [0] * (len(known) - len(wanted)):
            return False
        start += size
    return start == shape[dim]


def _constant(arg: Arg) -> Type:
    assert isinstance(arg, Const)
    return ScalarType(arg.dtype)
