"""Writes docs/ops.md from the op table: python -m tests.op_docs"""

from collections import defaultdict
from pathlib import Path

from fuser.ir import OPS, UNSUPPORTED_OPS, Family

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"


def signature(op):
    return ", ".join(param.name if param.required else f"{param.name}={param.default!r}" for param in op.params)


def names(ops):
    return ", ".join(f"`{name}`" for name in sorted(ops))


def page():
    pointwise = defaultdict(list)
    for op in OPS.values():
        if op.pointwise:
            takes = "any" if op.pointwise.floats or not op.pointwise.ints else "integers and bools"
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
        "`shape`, `tensor_sizes` and `at` stand for `size`; `add_alpha` and `sub_alpha` for a `mul` and an `add`",
        "or `sub`.",
        "",
        "## Not supported",
        "",
        f"These raise `fuser.UnsupportedError`: {names(UNSUPPORTED_OPS)}.",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
