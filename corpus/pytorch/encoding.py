"""Torch cases to JSON and back. Every later release must read what this writes; docs/corpus.md describes it."""

import re
from functools import partial
from typing import Any, cast

import torch

from corpus.fusion.decoding import MAX_CALLS, MAX_ITEMS, MAX_RANK, read_number, read_recipe
from corpus.fusion.encoding import encode_recipe
from corpus.jsontext import Line, encode_number
from corpus.pytorch.case import Arg, Call, Input, Listed, Node, Program, Recipe, Ref, Slice, TorchCase, ViewOf, Word
from corpus.pytorch.inputs import elements_of
from corpus.pytorch.operators import WORDS, find_operator
from corpus.pytorch.settings import check_setting
from corpus.schema import FieldError, Schema, at, check_keys, expected, items, plain, short_text
from fuser import FusionError
from fuser.ir import DTYPES, DataType

_NAME = re.compile(r"v\d{1,18}", re.ASCII)
_READ = Schema(exact=True)
_plain_listed, _view = _READ.record(Listed), _READ.record(ViewOf, position="view_of")


def encode_case(case: TorchCase) -> dict[str, Any]:
    program = case.program
    return {
        "program": {
            "inputs": [_line(name=str(each.name), requires_grad=each.requires_grad) for each in program.inputs],
            "ops": list(map(_encode_node, program.nodes)),
            "outputs": list(map(str, program.outputs)),
        },
        "calls": [list(map(_encode_recipe, call)) for call in case.calls],
        "settings": Line(case.settings),
    }


def decode_case(data: dict[str, Any]) -> TorchCase:
    return cast(TorchCase, _READ[TorchCase](data))


def _line(**parts: object) -> Line:
    return Line({key: part for key, part in parts.items() if part not in (None, False, {})})


def _encode_node(node: Node) -> Line:
    results, args = _encode_arg(node.results), _encode_arg(node.args)
    keywords = {name: _encode_arg(arg) for name, arg in node.keywords}
    return _line(results=results, op=node.op, args=args, keywords=keywords, no_grad=node.no_grad)


def _encode_arg(arg: Arg) -> object:
    if isinstance(arg, Ref | Word):
        return str(arg) if isinstance(arg, Ref) else arg.text
    if isinstance(arg, Slice):
        return {"slice": _encode_arg((arg.start, arg.stop, arg.step))}
    if isinstance(arg, float | str):  # some JSON tools write 2.0 as 2
        return {"text": arg} if isinstance(arg, str) else {"float": encode_number(arg)}
    return list(map(_encode_arg, arg)) if isinstance(arg, tuple) else arg


def _encode_recipe(recipe: Recipe) -> Line:
    if isinstance(recipe, ViewOf):
        return Line(view_of=recipe.position, shape=recipe.shape, strides=recipe.strides, offset=recipe.offset)
    if not isinstance(recipe, Listed):
        return encode_recipe(recipe)
    elements = list(map(encode_number, elements_of(recipe).view(recipe.dtype.real.torch).tolist()))
    return Line(dtype=recipe.dtype.name, shape=recipe.shape, strides=recipe.strides, elements=elements)


def _ref(data: Any) -> Ref:
    fits = isinstance(data, str) and _NAME.fullmatch(data)
    return Ref(int(data[1:])) if fits else expected('the name of a value, such as "v3"', data)


def _arg(data: Any) -> Arg:
    match data:
        case None | int():
            return cast(Arg, data)
        case str() if data in WORDS or _NAME.fullmatch(data):
            return Word(data) if data in WORDS else _ref(data)
        case list():
            return items(_arg, data, MAX_ITEMS)
        case {"float": number} if len(data) == 1:
            return float(str(+at("float", read_number, number)))
        case {"text": text} if len(data) == 1:
            return at("text", short_text, text)
        case {"slice": [_, _, _] as parts} if len(data) == 1:
            return Slice(*at("slice", partial(items, _arg), parts))
    expected('a value\'s name, an integer, a dtype, a list, or an object with the key "float", "text" or "slice"', data)


def _node(data: Any) -> Node:
    check_keys(data, ("op", "args"), ("results", "op", "args", "keywords", "no_grad"))
    try:
        op = find_operator(at("op", short_text, data["op"])).name
    except FusionError as error:
        raise FieldError(str(error), "op") from None
    results = data.get("results")
    return Node(
        op,
        at("args", partial(items, _arg, most=MAX_ITEMS), data["args"]),
        tuple((at("keywords", _READ[dict[str, Arg] | None], data.get("keywords")) or {}).items()),
        None if results is None else at("results", _READ[tuple[Ref, ...] if type(results) is list else Ref], results),
        bool(at("no_grad", _READ[bool | None], data.get("no_grad"))),
    )


def _recipe(data: Any) -> Recipe:
    if "view_of" in plain(dict, data):
        return cast(ViewOf, _view(data))
    if "elements" not in data:
        return read_recipe(data)
    check_keys(data, keys := ("dtype", "shape", "strides", "elements"), keys)
    if (dtype := at("dtype", _READ[DataType], data["dtype"])) not in DTYPES:
        expected("the dtype of a tensor", data["dtype"], "dtype")
    numbers = at("elements", partial(items, read_number), data["elements"])
    try:
        elements = torch.tensor(numbers, dtype=dtype.real.torch)
    except (RuntimeError, ValueError, OverflowError):
        expected(f"numbers that fit {dtype.name}", data["elements"], "elements")
    layout = {key: data[key] for key in keys[:3]}
    return cast(Listed, _plain_listed(layout, data=elements.view(torch.uint8).numpy().tobytes()))


def _settings(data: Any) -> tuple[tuple[str, Any], ...]:
    try:
        for key, value in plain(dict, data).items():
            check_setting(key, value)
    except FusionError as error:
        raise FieldError(str(error)) from None
    return tuple(data.items())


_READ |= {Ref: _ref, Arg: _arg, TorchCase.__annotations__["settings"]: _settings}
_READ[dict[str, Arg] | None] = lambda data: data and {key: at(key, _arg, data[key]) for key in plain(dict, data)}
_READ[Program] = _READ.record(Program, nodes="ops")
_READ[tuple[int, ...]] = partial(items, _READ[int], most=MAX_RANK)
_READ[tuple[Call, ...]] = partial(items, partial(items, _recipe, most=MAX_ITEMS), most=MAX_CALLS)
_READ[tuple[Input, ...]] = partial(items, _READ[Input], most=MAX_ITEMS)
_READ[tuple[Node, ...]] = partial(items, _node, most=MAX_ITEMS)
