"""Entries to JSON and back. Every later release must read what this writes; docs/corpus.md describes it."""

import re
from dataclasses import asdict, fields
from math import prod
from typing import Any, get_args

from corpus.case import MAX_TENSOR_BYTES, VALUE_KINDS, Call, Case, Recipe, SameAs, ScalarRecipe, TensorRecipe, Values
from corpus.entry import Entry, EntryError, Status
from corpus.jsontext import Cursor, Line, dumps, encode_number, loads
from corpus.recipes import storage_size
from fuser import DeviceProfile, FusionError, Options, __version__
from fuser.ir import (
    DTYPES,
    OPS,
    Arg,
    Const,
    DataType,
    Input,
    Kind,
    Node,
    Number,
    Output,
    Program,
    ScalarInput,
    TensorInput,
    Value,
)

VERSION = 1

MAX_FILE_BYTES = 64 * 2**20
MAX_ITEMS = 200_000  # ops, inputs or outputs, or items of one argument
MAX_CALLS = 1_000
MAX_RANK = 64
_MAX_INT = 2**63 - 1
_MAX_ELEMENTS = 2**56

_VALUE_NAME = re.compile(r"v(\d{1,18})", re.ASCII)
_FLOAT_DTYPES = tuple(dtype for dtype in DTYPES if dtype.kind is Kind.FLOAT)


def encode_entry(entry: Entry) -> bytes:
    document = {
        "version": VERSION,
        "title": entry.title,
        "target": entry.target,
        "status": entry.status,
        "signature": entry.signature,
        "kind": entry.kind,
        "message": entry.message,
        **encode_case(entry.case),
        "origin": dict(entry.origin),
        "environment": dict(entry.environment),
        "notes": entry.notes,
        "details": entry.details.split("\n") if entry.details else [],
    }
    # A lone surrogate, as in a file name that is not UTF-8, comes out as the JSON escape that reads back as it.
    return (dumps(document) + "\n").encode(errors="backslashreplace")


def decode_entry(raw: bytes) -> Entry:
    """Raises EntryError. The program is read, not verified: an entry may hold an invalid one."""
    if len(raw) > MAX_FILE_BYTES:
        raise EntryError(f"expected an entry of at most {MAX_FILE_BYTES >> 20} MiB, got a larger file")
    document = loads(raw)
    version = document["version"].integer(1, _MAX_INT)
    if version > VERSION:
        document.fail(
            f"written in a newer format (version {version}) than fusefuzz {__version__} reads "
            f"(version {VERSION}): upgrade fusefuzz"
        )
    document.allow("version", "program", "calls", "options", *(each.name for each in fields(Entry)[1:]))
    environment = document.get("environment", {})
    return Entry(
        case=decode_case(document),
        target=document["target"].read(str),
        status=document["status"].choice(get_args(Status)),
        signature=document.get("signature").read_nullable(str),
        kind=document.get("kind").read_nullable(str),
        message=document.get("message", "").read(str),
        title=document.get("title", "").read(str),
        origin=document.get("origin", {}).read(dict),
        environment={key: environment[key].read(str) for key in environment.read(dict)},
        notes=tuple(note.read(str) for note in document.get("notes", []).items(MAX_ITEMS)),
        details="\n".join(line.read(str) for line in document.get("details", []).items(MAX_ITEMS)),
    )


def encode_case(case: Case) -> dict[str, Any]:
    return {
        "program": {
            "inputs": [_encode_input(spec) for spec in case.program.inputs],
            "ops": [_encode_node(node) for node in case.program.nodes],
            "outputs": [_encode_output(output) for output in case.program.outputs],
        },
        "calls": [[_encode_recipe(recipe) for recipe in call] for call in case.calls],
        "options": None if case.options is None else _encode_options(case.options),
    }


def decode_case(document: Cursor) -> Case:
    program = document["program"]
    program.allow("inputs", "ops", "outputs")
    return Case(
        Program(
            tuple(map(_decode_input, program["inputs"].items(MAX_ITEMS))),
            tuple(map(_decode_node, program["ops"].items(MAX_ITEMS))),
            tuple(map(_decode_output, program["outputs"].items(MAX_ITEMS))),
        ),
        tuple(map(_decode_call, document["calls"].items(MAX_CALLS))),
        _decode_options(document.get("options")),
    )


def _encode_scalar(number: Number | complex) -> object:
    if isinstance(number, complex):
        return {"real": encode_number(number.real), "imag": encode_number(number.imag)}
    return encode_number(number)


def _decode_scalar(number: Cursor) -> Number | complex:
    if not isinstance(number.data, dict):
        return number.number()
    number.allow("real", "imag")
    return complex(*(float(str(+number[part].number())) for part in ("real", "imag")))


def _encode_arg(arg: Arg) -> object:
    """Each form says what it is, so that the arguments of an invalid call are kept too."""
    if isinstance(arg, Value):
        return f"v{arg.id}"
    if isinstance(arg, Const):
        return {"value": _encode_scalar(arg.value), "dtype": arg.dtype.name}
    if isinstance(arg, DataType):
        return arg.name
    return [_encode_arg(item) for item in arg] if isinstance(arg, tuple) else arg


def _decode_arg(arg: Cursor) -> Arg:
    if arg.data is None or isinstance(arg.data, int):
        return arg.data
    if isinstance(arg.data, list):
        return tuple(map(_decode_arg, arg.items(MAX_ITEMS)))
    if isinstance(arg.data, dict):
        arg.allow("value", "dtype")
        value, dtype = _decode_scalar(arg["value"]), _decode_dtype(arg["dtype"])
        if dtype in _FLOAT_DTYPES and type(value) is int:
            value = float(str(value))  # some JSON tools write 2.0 as 2
        return Const(value, dtype)
    if not isinstance(arg.data, str):
        arg.expected('an integer, or a constant such as {"value": 0.5, "dtype": "Double"}')
    return DataType[arg.data] if arg.data in DataType.__members__ else _decode_value(arg)


def _decode_value(name: Cursor) -> Value:
    if match := _VALUE_NAME.fullmatch(name.read(str)):
        return Value(int(match[1]))
    name.expected('the name of a value, such as "v3"')


def _decode_dtype(name: Cursor) -> DataType:
    return DataType[name.choice(DataType.__members__)]


def _decode_integers(numbers: Cursor) -> tuple[int, ...]:
    return tuple(number.read(int) for number in numbers.items(MAX_RANK))


def _encode_input(spec: Input) -> Line:
    line = Line(name=_encode_arg(spec.value), dtype=spec.dtype.name)
    if isinstance(spec, TensorInput):
        line.update(shape=spec.shape, contiguity=spec.contiguity, stride_order=spec.stride_order)
        if spec.is_cpu:
            line["is_cpu"] = True
    return line


def _decode_input(spec: Cursor) -> Input:
    spec.allow("name", "dtype", "shape", "contiguity", "stride_order", "is_cpu")
    value, dtype = _decode_value(spec["name"]), _decode_dtype(spec["dtype"])
    if len(spec.data) == 2:
        return ScalarInput(value, dtype)
    return TensorInput(
        value,
        _decode_integers(spec["shape"]),
        tuple(flag.read_nullable(bool) for flag in spec["contiguity"].items(MAX_RANK)),
        dtype,
        _decode_integers(spec["stride_order"]),
        spec.get("is_cpu", False).read(bool),
    )


def _encode_node(node: Node) -> Line:
    args: object
    if node.op in OPS and len(node.args) == len(params := OPS[node.op].params):
        args = {
            param.name: _encode_arg(arg)
            for param, arg in zip(params, node.args, strict=True)
            if param.required or (type(arg), arg) != (type(param.default), param.default)
        }
    else:
        args = _encode_arg(node.args)  # an invalid call, whose arguments have no names
    return Line(results=_encode_arg(node.results), op=node.op, args=args)


def _decode_node(node: Cursor) -> Node:
    node.allow("results", "op", "args")
    name, args = node["op"].read(str), node["args"]
    results = tuple(map(_decode_value, node["results"].items(MAX_ITEMS)))
    if isinstance(args.data, list):
        return Node(name, tuple(map(_decode_arg, args.items(MAX_ITEMS))), results)
    if name not in OPS:
        node["op"].expected(f"an op that fusefuzz {__version__} knows (a newer one may know more)")
    params = OPS[name].params
    args.allow(*(param.name for param in params))
    decoded = (
        _decode_arg(args[param.name]) if param.required or param.name in args.data else param.default
        for param in params
    )
    return Node(name, tuple(decoded), results)


def _encode_output(output: Output) -> Line:
    parts = {"value": output.value, "stride_order": output.stride_order, "alias_input": output.alias}
    return Line({key: _encode_arg(part) for key, part in parts.items() if part is not None})


def _decode_output(output: Cursor) -> Output:
    output.allow("value", "stride_order", "alias_input")
    order, alias = output.get("stride_order"), output.get("alias_input")
    return Output(
        _decode_value(output["value"]),
        None if order.data is None else _decode_integers(order),
        None if alias.data is None else _decode_value(alias),
    )


def _encode_recipe(recipe: Recipe) -> Line:
    if isinstance(recipe, ScalarRecipe):
        return Line(scalar=_encode_scalar(recipe.value))
    if isinstance(recipe, SameAs):
        return Line(same_as=recipe.position)
    values = recipe.values
    fill = {"kind": values.kind, "low": encode_number(values.low), "high": encode_number(values.high)}
    fill |= {"seed": values.seed, **({"special": values.special} if values.special else {})}
    return Line(dtype=recipe.dtype.name, shape=recipe.shape, strides=recipe.strides, offset=recipe.offset, values=fill)


def _decode_call(call: Cursor) -> Call:
    recipes: list[Recipe] = []
    for position, recipe in enumerate(call.items(MAX_ITEMS)):
        if "scalar" in recipe.read(dict):
            recipe.allow("scalar")
            recipes.append(ScalarRecipe(_decode_scalar(recipe["scalar"])))
        elif "same_as" in recipe.data:
            recipe.allow("same_as")
            if not 0 <= (earlier := recipe["same_as"].read(int)) < position:
                recipe["same_as"].expected("the position of an earlier input of this call")
            recipes.append(SameAs(earlier))
        else:
            recipes.append(_decode_tensor(recipe))
    return tuple(recipes)


def _decode_tensor(recipe: Cursor) -> TensorRecipe:
    recipe.allow("dtype", "shape", "strides", "offset", "values")
    dtype = _decode_dtype(recipe["dtype"])
    shape = tuple(size.integer(0, _MAX_INT) for size in recipe["shape"].items(MAX_RANK))
    strides = tuple(stride.integer(0, _MAX_INT) for stride in recipe["strides"].items(MAX_RANK))
    offset = recipe.get("offset", 0).integer(0, _MAX_INT)
    if len(strides) != len(shape):
        recipe["strides"].expected(f"{len(shape)} strides, one for each axis")
    if prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
        recipe["shape"].expected("at most 2**56 elements")
    fill = _decode_fill(recipe["values"])
    tensor = TensorRecipe(dtype=dtype, shape=shape, strides=strides, offset=offset, values=fill)
    storage_bytes = storage_size(tensor) * (dtype.itemsize if dtype in DTYPES else 1)
    if storage_bytes > MAX_TENSOR_BYTES:
        recipe.fail(
            f"expected a tensor of at most {MAX_TENSOR_BYTES >> 30} GiB, got one of {storage_bytes >> 30:,} GiB"
        )
    return tensor


def _decode_fill(values: Cursor) -> Values:
    values.allow("kind", "low", "high", "seed", "special")
    special = values.get("special", 0.0)
    if not 0 <= special.number() <= 1:
        special.expected("a share from 0 to 1")
    return Values(
        kind=values["kind"].choice(VALUE_KINDS),
        low=values.get("low", 0).number(),
        high=values.get("high", 1).number(),
        seed=values.get("seed", 0).integer(-(2**63), 2**64 - 1),
        special=float(special.number()),
    )


def _encode_options(options: Options) -> Line:
    """Only what is forced. A profile is written whole, since its defaults may change."""
    defaults = asdict(Options())
    return Line({name: value for name, value in asdict(options).items() if value != defaults[name]})


def _decode_options(options: Cursor) -> Options | None:
    if options.data is None:
        return None
    options.allow(*(each.name for each in fields(Options)))
    profile = options.get("profile")
    if profile.data is not None:
        profile.allow(*(each.name for each in fields(DeviceProfile)))
    try:
        return Options(**options.data | {"profile": None if profile.data is None else DeviceProfile(**profile.data)})
    except FusionError as error:
        options.fail(str(error))
