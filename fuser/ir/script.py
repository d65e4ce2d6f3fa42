"""A Program as calls to nvFuser's API: printed as source text, or made on any module's FusionDefinition."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from fuser.errors import FusionError
from fuser.ir import OPS, Arg, Const, DataType, Input, Node, Program, ScalarInput, Takes, Type, Value, infer, input_type
from fuser.ir.arguments import check_dense, span
from fuser.ir.verify import name_of

Call = tuple[list[Arg], dict[str, Arg]]

_BY_POSITION = (Takes.OPERAND, Takes.TENSOR, Takes.TENSORS, Takes.SCALAR, Takes.EXTENT)


def _declaration(spec: Input) -> tuple[str, Call]:
    if isinstance(spec, ScalarInput):
        return "define_scalar", ([None], {"dtype": spec.dtype})
    keywords: dict[str, Arg] = {"shape": spec.shape, "contiguity": spec.contiguity, "dtype": spec.dtype}
    if spec.is_cpu:
        keywords["is_cpu"] = True
    if list(spec.stride_order) != sorted(spec.stride_order, reverse=True):
        keywords["stride_order"] = spec.stride_order
    return "define_tensor", ([], keywords)


def _call(node: Node) -> Call:
    """Leading operands by position, as nvFuser requires; the rest by keyword, left out where at their default."""
    positional: list[Arg] = []
    keywords: dict[str, Arg] = {}
    for position, (param, arg) in enumerate(zip(OPS[node.op].params, node.args, strict=True)):
        if not param.required and arg == param.default and param.name != "dim":
            continue
        if param.takes in _BY_POSITION and position == len(positional) and not param.name.startswith("rng_"):
            positional.append(arg)
        else:
            keywords[param.name] = arg
    return positional, keywords


def _calls(program: Program) -> Iterator[tuple[tuple[Value, ...], str, Call]]:
    """(results, method of the definition, arguments) for each call that defines `program`."""
    for spec in program.inputs:
        yield (spec.value,), *_declaration(spec)
    for node in program.nodes:
        yield node.results, f"ops.{node.op}", _call(node)
    for output in program.outputs:
        extras: dict[str, Arg] = {"alias_input": output.alias, "stride_order": output.stride_order}
        yield (), "add_output", ([output.value], {key: arg for key, arg in extras.items() if arg is not None})


def define(program: Program, fd: Any, data_types: Any = DataType) -> None:
    """Makes `program`'s calls on `fd`, an open FusionDefinition of any module whose DataType is `data_types`."""
    handles: dict[Value, object] = {}

    def convert(arg: Arg) -> object:
        if isinstance(arg, Value):
            return handles[arg]
        if isinstance(arg, Const):
            return fd.define_scalar(arg.value, dtype=convert(arg.dtype))
        if isinstance(arg, DataType):
            return getattr(data_types, arg.name)
        return [convert(item) for item in arg] if isinstance(arg, tuple) else arg

    for results, method, (positional, keywords) in _calls(program):
        owner, _, name = method.rpartition(".")
        function = getattr(fd.ops if owner else fd, name)
        made = function(*map(convert, positional), **{key: convert(arg) for key, arg in keywords.items()})
        handles.update(zip(results, made if len(results) > 1 else [made], strict=False))


def number_text(number: object) -> str:
    """A number as Python source that gives it back exactly."""
    if isinstance(number, complex):
        return f"complex({number_text(number.real)}, {number_text(number.imag)})"
    return f'float("{number}")' if isinstance(number, float) and not math.isfinite(number) else repr(number)


def definition_text(program: Program) -> str:
    """The source of a function `nvfuser_fusion(fd)` that defines `program`, valid or not."""
    types = _types_while_valid(program)

    def text(arg: Arg) -> str:
        if isinstance(arg, Value):
            return name_of(arg, types)
        if isinstance(arg, Const):
            return f"fd.define_scalar({number_text(arg.value)}, dtype={arg.dtype!r})"
        return f"[{', '.join(map(text, arg))}]" if isinstance(arg, tuple) else repr(arg)

    lines = []
    for results, method, (positional, keywords) in _calls(program):
        arguments = ", ".join([*map(text, positional), *(f"{key}={text(arg)}" for key, arg in keywords.items())])
        target = f"{', '.join(map(text, results))} = " if results else ""
        lines.append(f"    {target}fd.{method}({arguments})\n")
    return "def nvfuser_fusion(fd: FusionDefinition) -> None:\n" + ("".join(lines) or "    pass\n")


def _types_while_valid(program: Program) -> dict[Value, Type]:
    types: dict[Value, Type] = {}
    with suppress(FusionError):  # types only choose between the prefixes T and S
        for spec in program.inputs:
            types[spec.value] = input_type(spec)
        for node in program.nodes:
            types.update(zip(node.results, infer(node, types), strict=True))
    return types


def _argument_text(argument: object) -> str:
    if not isinstance(argument, torch.Tensor):
        return number_text(argument)
    check_dense(argument)
    sizes, strides, offset = tuple(argument.shape), argument.stride(), argument.storage_offset()
    where = f"dtype={argument.dtype}, device={str(argument.device)!r}"
    # Zeros, since integers may be indices, and reading the real ones back would wait for the device.
    make = "randn" if (argument.is_floating_point() or argument.is_complex()) and argument.itemsize > 1 else "zeros"
    return f"torch.{make}({offset + span(argument)}, {where}).as_strided({sizes}, {strides}, {offset})"


def call_text(arguments: Sequence[object], options: object = None) -> str:
    """Source that runs `fd` on inputs laid out like `arguments`."""
    listed = "".join(f"    {_argument_text(argument)},\n" for argument in arguments)
    return f"\ninputs = [\n{listed}]\nfd.execute(inputs{'' if options is None else f', options={options!r}'})\n"


def repro_script(program: Program, arguments: Sequence[object] | None, options: object = None, before: str = "") -> str:
    """A script that defines `program`, makes the calls in `before`, and then one like `arguments`, if given."""
    calls = before + ("" if arguments is None else call_text(arguments, options))
    names = (
        "DataType, DeviceProfile, FusionDefinition, Options" if "options=" in calls else "DataType, FusionDefinition"
    )
    return (
        f"import torch\nfrom fuser import {names}\n\n\n{definition_text(program)}\n\n"
        f"with FusionDefinition() as fd:\n    nvfuser_fusion(fd)\n{calls}"
    )
