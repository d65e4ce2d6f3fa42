"""Turns a script's calls into a Program, checking each as it comes so that errors point at the script's line."""

from collections.abc import Iterable
from numbers import Complex, Integral, Real
from typing import Any, cast

import numpy as np
import torch

from fuser.errors import ArgumentTypeError, FusionError, UnsupportedError
from fuser.frontend.dialects import Args, Keywords, bind_op, is_list
from fuser.frontend.handles import Handle, Scalar, Tensor, Vector
from fuser.ir import (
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
    Takes,
    TensorType,
    Type,
    Value,
)
from fuser.ir.dtypes import PYTHON_TYPES
from fuser.ir.verify import blame, check_dtype, check_output, const_type, find_op, infer, input_type

_GATHERS = ("gather", "take_along_axis")
_ALONG_AN_AXIS = (*_GATHERS, "index_select", "squeeze", *(name for name in OPS if name.startswith("scatter")))


def as_number(arg: object) -> Number | complex | None:
    """`arg` as a plain Python number, NumPy's included; None if it is no number."""
    if isinstance(arg, bool | np.bool_):
        return bool(arg)
    if isinstance(arg, Integral):
        return int(arg)
    if isinstance(arg, Real):
        return float(arg)
    return complex(arg) if isinstance(arg, Complex) else None


def show(arg: object) -> str:
    """A refused argument, as a message names it."""
    if isinstance(arg, torch.Tensor):
        return "a torch tensor (declare an input with define_tensor or from_pytorch, and pass this one to execute)"
    return repr(arg) if isinstance(arg, Handle | Vector) else f"{type(arg).__name__} {arg!r:.60}"


def _is_integral(arg: object) -> bool:
    return isinstance(arg, Integral) or (isinstance(arg, Handle) and arg.dtype().kind <= Kind.INT)


def _is_float_tensor(arg: object) -> bool:
    return isinstance(arg, Tensor) and arg.dtype().kind is Kind.FLOAT


def make_const(number: Number | complex, dtype: DataType | None) -> Const:
    if dtype is None or dtype is DataType.Null:
        return Const.of(number)
    kind = check_dtype(dtype).kind
    try:
        value = PYTHON_TYPES[kind](number)
    except (OverflowError, TypeError, ValueError):
        raise FusionError(f"expected a constant that fits {dtype.name}, got {number}") from None
    return Const(value, dtype)


class Recorder:
    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.outputs: list[Output] = []
        self.types: dict[Value, Type] = {}
        self.sealed = False
        self.true_division = False  # in the dialect of 2022, `div` did not truncate integers
        self._ordered: list[Input] = []  # those that `take_next` has named

    def program(self) -> Program:
        return Program(tuple(self.inputs), tuple(self.nodes), tuple(self.outputs))

    def check_open(self) -> None:
        if self.sealed:
            raise FusionError("expected a call inside `with FusionDefinition() as fd:`, got one after the block ended")

    def next_value(self, ahead: int = 0) -> Value:
        self.check_open()
        return Value(len(self.types) + ahead)

    def add_input(self, spec: Input) -> Any:
        handle = self._define(spec.value, input_type(spec))
        self.inputs.append(spec)
        return handle

    def take_next(self, arg: object) -> None:
        """If `arg` is an input, puts it after those that earlier such calls named. The others keep their places."""
        named = arg.ref if isinstance(arg, Handle) and arg.recorder is self else None
        self._ordered += [spec for spec in self.inputs if spec.value == named and spec not in self._ordered]
        in_order = iter(self._ordered)
        self.inputs = [next(in_order) if spec in self._ordered else spec for spec in self.inputs]

    def constant(self, const: Const) -> Scalar:
        return Scalar(self, const, const_type(const))

    def call(self, name: str, args: Args, keywords: Keywords) -> Any:
        """Records `fd.ops.<name>(*args, **keywords)` and returns its handle, or a tuple of them."""
        if name == "div" and self.true_division and all(map(_is_integral, args)):
            name = "truediv"
        op = find_op(name)
        with blame(name):
            self.check_open()
            bound = bind_op(op, args, keywords)
            if name in _GATHERS and _is_float_tensor(bound.get("index")):
                # nvFuser's kernels cast these indices, and Thunder's cross-entropy relies on that.
                bound["index"] = self.call("cast", (bound["index"], DataType.Int), {})
            if name == "sdpfa_bwd":
                bound |= self._dropout_state(bound)
            if name in _ALONG_AN_AXIS and (result := self._along_no_axis(name, bound)) is not None:
                return result
            converted: list[Arg] = []
            for param in op.params:
                with blame(param.name):
                    if param.name in bound:
                        converted.append(self._convert(param.takes, bound[param.name]))
                    elif param.required:
                        raise ArgumentTypeError(f"expected {param.takes.value}, got no such argument")
                    else:
                        converted.append(param.default)
        # Only now, since converting a tensor's shape() records its sizes.
        results = tuple(self.next_value(ahead) for ahead in range(op.results))
        node = Node(name, tuple(converted), results)
        handles = tuple(map(self._define, results, infer(node, self.types)))
        self.nodes.append(node)
        return handles if op.results > 1 else handles[0]

    def _dropout_state(self, bound: Keywords) -> dict[str, Tensor]:
        """As two 0-d Ints. nvFuser, like torch's flash attention, keeps both in its seed, which is UInt64."""
        names = ("philox_seed", "philox_offset")
        given = {name: each for name in names if isinstance(each := bound.get(name), Tensor)}
        state = {name: Tensor(each.recorder, each.ref, each.type) for name, each in given.items()}  # not `is_unsigned`
        if (pair := state.get(names[0])) and pair.type.shape in ((2,), (-1,)):
            return {name: self.call("select", (pair, at, 0), {}) for at, name in enumerate(names)}
        return state

    def _along_no_axis(self, name: str, bound: dict[str, Any]) -> Any:
        """As in torch, a 0-d tensor passes for one of a single element. None if the call needs no such reading."""
        arg, index = bound.get("arg"), bound.get("index")
        tensors = {key: given for key, given in bound.items() if isinstance(given, Tensor)}
        ranks = {tensor.ndim for tensor in tensors.values()}
        like = index if name in _GATHERS else arg  # has the result's shape
        if not isinstance(arg, Tensor) or not isinstance(like, Tensor) or (arg.ndim and like.ndim) or max(ranks) > 1:
            return None
        lifted = {key: self.call("reshape", (each, [1]), {}) for key, each in tensors.items() if not each.ndim}
        result = self.call(name, (), bound | lifted)
        return result if like.ndim else self.call("reshape", (result, []), {})

    def add_output(self, output: Output) -> None:
        check_output(output, self.inputs, self.outputs, self.types)
        self.outputs.append(output)

    def tensor_value(self, arg: object) -> Value:
        if not isinstance(arg, Tensor):
            raise ArgumentTypeError(f"expected a tensor, got {show(arg)}")
        self._check_usable(arg)
        return arg.ref

    def _define(self, value: Value, found: Type) -> Handle:
        self.types[value] = found
        return (Tensor if isinstance(found, TensorType) else Scalar)(self, value, found)

    def _check_usable(self, handle: Handle) -> None:
        if handle.recorder is not self:
            raise FusionError(f"expected a value of this definition, got {handle!r} from another")
        if handle.is_unsigned:
            raise UnsupportedError(
                "expected a dtype that kernels take, got UInt64, which is only for sdpfa_bwd's state"
            )

    def _convert(self, takes: Takes, arg: object) -> Arg:
        """The IR's form of a Python argument. Whether it suits the parameter is for the verifier to say."""
        if arg is None or isinstance(arg, DataType):
            return arg
        if takes.item is not None and is_list(arg):
            return tuple(self._convert(takes.item, item) for item in cast(Iterable[object], arg))
        if isinstance(arg, Handle):
            self._check_usable(arg)
            if takes is Takes.EXTENT and isinstance(arg, Scalar) and arg.dtype().kind is Kind.FLOAT:
                return cast(Value, self.call("cast", (arg, DataType.Int), {}).ref)  # as nvFuser casts any size
            literal = takes in (Takes.EXTENT, Takes.INT) and arg.dtype().kind is Kind.INT
            return int(arg.ref.value.real) if literal and isinstance(arg.ref, Const) else arg.ref
        number = as_number(arg)
        if number is not None and takes in (Takes.OPERAND, Takes.SCALAR, Takes.SETTING):
            return Const.of(number)
        if isinstance(number, int):
            return number
        raise ArgumentTypeError(f"expected {takes.value}, got {show(arg)}")
