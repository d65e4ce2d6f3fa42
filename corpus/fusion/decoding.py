"""Cases from JSON. The dataclasses' annotations drive it, and this file says where the format departs from them."""

import re
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, cast

from corpus.case import MAX_TENSOR_BYTES, Call, Case, Recipe, SameAs, ScalarRecipe, TensorRecipe, Values
from corpus.jsontext import SPELLED_FLOATS
from corpus.recipes import storage_size
from corpus.schema import FieldError, Schema, at, between, check_keys, expected, items, plain, short_text
from fuser import __version__
from fuser.ir import DTYPES, OPS, Arg, Const, DataType, Input, Kind, Node, Number, Output, Program, Value
from fuser.ir.program import ScalarInput, TensorInput

MAX_ITEMS = 200_000  # ops, inputs or outputs, or items of one argument
MAX_CALLS = 1_000
MAX_RANK = 64
_MAX_ELEMENTS = 2**56

_VALUE_NAME = re.compile(r"v\d{1,18}", re.ASCII)

_READ = Schema(exact=True)
_size, _seed = between(0, 2**63 - 1), between(-(2**63), 2**64 - 1)
_plain_const, _plain_values = map(_READ.record, (Const, Values))
_scalar_input, _tensor_input = (_READ.record(kind, value="name") for kind in (ScalarInput, TensorInput))


def decode_case(data: dict[str, Any]) -> Case:
    """The program is read, not verified: an entry may hold an invalid one."""
    return cast(Case, _READ[Case](data))


def read_number(data: Any) -> Number:
    if data in SPELLED_FLOATS:
        return float(data)
    return data if isinstance(data, int | float) else expected('a number, or "nan", "inf", "-inf" or "-0.0"', data)


def _scalar(data: Any) -> Number | complex:
    if not isinstance(data, dict):
        return read_number(data)
    check_keys(data, parts := ("real", "imag"), parts)
    return complex(*(float(str(+at(part, read_number, data[part]))) for part in parts))


def _value(data: Any) -> Value:
    return (isinstance(data, str) and _named(data[:20])) or expected('the name of a value, such as "v3"', data)


@lru_cache(maxsize=4096)  # so that the uses of a value share one object
def _named(text: str) -> Value | None:
    return Value(int(text[1:])) if _VALUE_NAME.fullmatch(text) else None


def _arg(data: Any) -> Arg:
    if data is None or isinstance(data, int):
        return data
    if isinstance(data, str):
        return DataType[data] if data in DataType.__members__ else _value(data)
    if isinstance(data, list):
        return items(_arg, data, MAX_ITEMS)
    if isinstance(data, float):
        expected('an integer, or a constant such as {"value": 0.5, "dtype": "Double"}', data)
    const: Const = _plain_const(data)
    if const.dtype in DTYPES and const.dtype.kind is Kind.FLOAT and type(const.value) is int:
        return replace(const, value=float(str(const.value)))  # some JSON tools write 2.0 as 2
    return const


def _node(data: Any) -> Node:
    check_keys(data, keys := ("results", "op", "args"), keys)
    op = at("op", short_text, data["op"])
    if op not in OPS and not isinstance(data["args"], list):
        expected(f"an op that fusefuzz {__version__} knows (a newer one may know more)", op, "op")
    results = at("results", partial(items, _value), data["results"])
    return Node(op, at("args", partial(_args, op), data["args"]), results)


def _args(op: str, data: Any) -> tuple[Arg, ...]:
    if isinstance(data, list):
        return items(_arg, data, MAX_ITEMS)
    params = {param.name: param for param in OPS[op].params}
    check_keys(data, [key for key, param in params.items() if param.required], params)
    return tuple(at(key, _arg, data[key]) if key in data else param.default for key, param in params.items())


def _call(data: Any) -> Call:
    for position, recipe in enumerate(call := items(read_recipe, data, MAX_ITEMS)):
        if isinstance(recipe, SameAs) and not 0 <= recipe.position < position:
            expected("the position of an earlier input of this call", recipe.position, position, "same_as")
    return call


def read_recipe(data: Any) -> Recipe:
    kind = ScalarRecipe if "scalar" in plain(dict, data) else SameAs if "same_as" in data else TensorRecipe
    recipe: Recipe = _READ[kind](data)
    if not isinstance(recipe, TensorRecipe):
        return recipe
    at("offset", _size, recipe.offset)
    for key in ("shape", "strides"):
        at(key, partial(items, _size), data[key])
    if len(recipe.strides) != len(recipe.shape):
        expected(f"{len(recipe.shape)} strides, one for each axis", recipe.strides, "strides")
    if prod(max(size, 1) for size in recipe.shape) > _MAX_ELEMENTS:
        expected("at most 2**56 elements", recipe.shape, "shape")
    if (size := storage_size(recipe) * (recipe.dtype.itemsize if recipe.dtype in DTYPES else 1)) > MAX_TENSOR_BYTES:
        raise FieldError(f"expected a tensor of at most {MAX_TENSOR_BYTES >> 30} GiB, got one of {size >> 30:,} GiB")
    return recipe


def _values(data: Any) -> Values:
    values: Values = _plain_values(data)
    if not 0 <= values.special <= 1:
        expected("a share from 0 to 1", data["special"], "special")
    return replace(values, seed=at("seed", _seed, values.seed), special=float(values.special))


_READ |= {Value: _value, Number: read_number, float: read_number, Number | complex: _scalar, Values: _values}
_READ[Input] = lambda data: (_scalar_input if len(plain(dict, data)) <= 2 else _tensor_input)(data)
_READ[Output] = _READ.record(Output, alias="alias_input")
_READ[Program] = _READ.record(Program, nodes="ops")
_READ[ScalarRecipe] = _READ.record(ScalarRecipe, value="scalar")
_READ[SameAs] = _READ.record(SameAs, position="same_as")
_READ[tuple[Call, ...]] = partial(items, _call, most=MAX_CALLS)
_READ[tuple[int, ...]] = partial(items, _READ[int], most=MAX_RANK)
_READ[tuple[bool | None, ...]] = partial(items, _READ[bool | None], most=MAX_RANK)
_READ[tuple[Input, ...]] = partial(items, _READ[Input], most=MAX_ITEMS)
_READ[tuple[Node, ...]] = partial(items, _node, most=MAX_ITEMS)
_READ[tuple[Output, ...]] = partial(items, _READ[Output], most=MAX_ITEMS)
