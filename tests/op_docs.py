"""Writes docs/ops.md from the op table: python -m tests.op_docs"""

from collections import defaultdict
from pathlib import Path

from fuser.frontend.absent import ABSENT_HOOKS, ABSENT_MEMBERS, ABSENT_NAMES, OWN_INSIDES
from fuser.ir import DTYPES, OPS, UNSUPPORTED_OPS, DataType, Family, Kind
from fuser.ir.ops import WHY_UNSUPPORTED
from fuser.tuning import LONGEST_SORT

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"


def signature(op):
    return ", ".join(param.name if param.required else f"{param.name}={param.default!r}" for param in op.params)


def names(ops):
    return ", ".join(f"`{name}`" for name in sorted(ops))


def absent():
    reasons = {
        **{f"fd.ops.{name}": WHY_UNSUPPORTED[name] for name in UNSUPPORTED_OPS},
        **{f"fuser.{name}": reason for name, reason in ABSENT_NAMES.items()},
        **{f"FusionDefinition.{name}": reason for name, reason in ABSENT_HOOKS.items()},
        **{f"fd.{name}": reason for name, reason in ABSENT_MEMBERS.items()},
        **{repr(dtype): "no kernel takes this dtype" for dtype in DataType if dtype not in (*DTYPES, DataType.Null)},
        repr(DataType.UInt64): "no kernel takes this dtype; an input of it serves only as the state of `sdpfa_bwd`",
        "fd.fusion": f"{OWN_INSIDES}. This one serves only `LRUCache`",
    }
    groups = defaultdict(list)
    for name, reason in sorted(reasons.items()):
        groups[reason].append(name)
    return groups


def page():
    pointwise = defaultdict(list)
    for op in OPS.values():
        if op.pointwise:
            takes = {Kind.FLOAT: "real", Kind.INT: "integers and bools"}.get(max(op.pointwise.kinds), "any")
            pointwise[signature(op), takes, op.pointwise.typing.value].append(op.name)
    others = [op for family in Family for op in OPS.values() if op.family is family and not op.pointwise]
    lines = [
        "# Ops",
        "",
        "Generated from the op table by `python -m tests.op_docs`. [semantics.md](semantics.md) has the rules.",
        "",
        "## Pointwise",
        "",
        "| Ops | Parameters | Operand dtypes | Result dtype |",
        "|---|---|---|---|",
        *(f"| {names(ops)} | {' | '.join(columns)} |" for columns, ops in pointwise.items()),
        "",
        "## Others",
        "",
        "| Op | Family | Parameters |",
        "|---|---|---|",
        *(f"| `{op.name}` | {op.family.value} | {signature(op)} |" for op in others),
        "",
        "The families matmul and sort run in torch, each as a segment of its own. The exception is a `topk` of at most",
        "10 results from a row of at most 4,096 elements of at most 32 bits, which is a generated kernel; so is an",
        f"`argsort` of at most {LONGEST_SORT} elements, or a `topk` that takes more than 10 or most of them.",
        "",
        "nvFuser has no `scatter_add`, `scatter_prod`, `scatter_max` or `scatter_min`.",
        "",
        "`shape`, `tensor_sizes` and `at` stand for `size`; `add_alpha` and `sub_alpha` for a `mul` and an `add`",
        "or `sub`. `batch_norm(arg, weight, bias, running_mean, running_var, momentum, eps, training,",
        "channels_last=False)` stands for a `var_mean` and arithmetic.",
        "",
        "These stand for several ops each, which is how `repr(fd)` shows them. They give what torch's functions of",
        "the same names give, dtypes included; `dim=` serves for `dims=`. nvFuser has none of them.",
        "",
        "| Call | Notes |",
        "|---|---|",
        "| `mean(arg, dims=None, keepdim=False)` | Narrow floats are summed in Float, and rounded once. |",
        "| `softmax(arg, dim)`, `log_softmax(arg, dim)` | Likewise. |",
        "| `argmax(arg, dims=None, keepdim=False)`, `argmin` | The first of equals, or the first NaN. Over a symbolic "
        "axis that is empty in a call, the greatest Int. |",
        "| `flip(arg, dims)` | A new tensor. |",
        "| `t[0, 1:-1, ..., None, ::2]` | Integers, slices, `None` and `...`. A slice's bounds may be scalars of the "
        "definition; its step is 1 or more. |",
        "",
        "## Not supported",
        "",
        "Using one of these raises `fuser.UnsupportedError`. The module's names can still be imported.",
        "",
        "| Names | Why |",
        "|---|---|",
        *(f"| {names(group)} | {reason[0].upper()}{reason[1:]}. |" for reason, group in absent().items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
